"""The third step: the writes and the hook calls that bring the cluster to the groups as they were decided."""
