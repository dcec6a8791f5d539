"""The linear layer. 16-bit floats take their bias in float32, and are rounded once."""

from __future__ import annotations

from anyshape.graph import Value
from anyshape.primitives import GraphBuilder


def linear(b: GraphBuilder, x: Value, matrix: Value, bias: Value | None) -> Value:
    """`x @ matrix + bias`."""
    y = b.matmul(x, matrix, widens=True)
    return b.cast(b.add(y, b.cast(bias, y.dtype)) if bias else y, x.dtype)
