"""The CUDA runtime: runs compiled programs on NVIDIA GPUs, through the driver API alone."""
