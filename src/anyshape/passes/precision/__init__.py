"""The option `precision`: rounds weights, and the rows that are multiplied by them."""
