"""The ModelServing API: its models, rules, names and CRD."""
