"""The `curv` command."""
