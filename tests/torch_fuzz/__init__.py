"""A differential fuzzer of PyTorch programs, against eager mode."""
