"""What convolution, attention, norms and the like mean, in primitives, for every front end."""
