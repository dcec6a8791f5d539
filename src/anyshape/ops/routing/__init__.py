"""`moe_init_routing`: sorts the tokens of a mixture of experts by expert."""
