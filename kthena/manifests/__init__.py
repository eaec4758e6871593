"""Reads files: YAML and JSON as kubectl reads them, with errors that name their line."""
