"""`moe_unpermute`: brings the experts' rows back to their tokens."""
