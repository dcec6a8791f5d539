"""Change detection: checks in each call that a module and its weights are as compiled."""
