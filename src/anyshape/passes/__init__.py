"""Graph rewrites. `compiler.py` has their order."""
