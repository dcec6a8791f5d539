"""`grouped_matmul`: each group of rows times a matrix of its own."""
