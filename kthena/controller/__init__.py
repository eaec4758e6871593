"""Runs plans against a cluster: the caches, the work queue, the executor and the hooks that do I/O."""
