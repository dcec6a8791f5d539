"""Scripts that run where anyshape is not installed, and so import nothing of it."""
