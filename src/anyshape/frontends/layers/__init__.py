"""Decompositions that the front ends share: convolution, attention, norms and other layers."""
