"""The status and the events: what a plan found, for people and for autoscalers."""
