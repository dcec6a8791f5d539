"""Operators that are called directly, on arrays. Each compiles once for each rank and dtype."""

from anyshape.ops.gathering import gather

__all__ = ["gather"]
