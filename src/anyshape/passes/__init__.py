"""Graph rewrites, and the fusion that turns a graph into kernels."""
