"""Decides what to do with one ModelServing, with no I/O. Start at `planner.plan`."""
