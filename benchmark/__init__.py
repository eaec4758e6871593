"""Measures the controller against the API server's own limit. docs/performance.md has the method."""
