"""Notices, in each call, that a module or its weights are no longer what was compiled."""
