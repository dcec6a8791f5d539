"""Graph passes: each takes a graph and returns the next. `compiler.py` has their order."""
