"""`scatter_mean`, its counts and its gradient."""
