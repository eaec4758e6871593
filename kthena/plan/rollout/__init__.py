"""Rollout strategies. They propose, and `budgets` decides."""
