"""The `jaxloader` command: a thin layer over public functions."""
