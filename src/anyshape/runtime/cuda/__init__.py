"""Runs compiled programs on NVIDIA GPUs, through the driver alone."""
