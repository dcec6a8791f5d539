"""Operator fusion: decides which values are materialized, and lowers each group to a kernel."""
