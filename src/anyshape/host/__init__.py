"""The program that checks a call, computes its sizes, plans its memory and launches kernels."""
