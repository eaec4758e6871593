"""What is in the cluster, as values: the snapshot, pods, units and the record. The commands read it too."""
