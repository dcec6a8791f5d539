"""`moe_gating_top_k`: each token's experts and their weights."""
