"""Plain facts about Kubernetes objects: kinds, JSON, quantities and times. No I/O."""
