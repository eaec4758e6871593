"""Decides what to do about one ModelServing: scaling, recovery, rollout and status. Pure: it does no I/O."""
