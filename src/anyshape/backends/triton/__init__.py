"""Triton kernels for GPUs and Ascend NPUs, and the host code that launches them."""
