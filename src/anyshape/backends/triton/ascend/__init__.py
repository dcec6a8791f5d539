"""Writes a folder from which triton-ascend runs a model. `shipped/` is copied into it."""
