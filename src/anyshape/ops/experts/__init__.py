"""A whole mixture-of-experts block, as one operator."""
