"""Graphs whose results need gradients: a native forward and a native backward pass."""
