"""Finding plugins, building chains of them, and calling their hooks."""
