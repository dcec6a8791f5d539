"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape.frontends.layers.einsum import einsum
from anyshape.frontends.torch.calls import Call, Number, lowers
from anyshape.graph import Value


@lowers("matmul mm bmm mv dot")
def matmul(c: Call, x: Value, y: Value) -> Value:
    return c.b.matmul(x, y)


@lowers("linear")
def linear(c: Call, x: Value, weights: Value, bias: Value | None) -> Value:
    y = c.b.matmul(x, c.b.moveaxis(weights, 0, -1))
    return c.b.add(y, bias) if bias else y


@lowers("addmm baddbmm addmv")
def add_product(c: Call, bias: Value, x: Value, y: Value, beta: Number, alpha: Number) -> Value:
    b = c.b

    def scaled(term: Value, factor: Number) -> Value:
        return term if factor == 1 else b.mul(term, c.tensor(factor, term.dtype))

    result = scaled(b.matmul(x, y), alpha)
    # With a beta of 0 the bias is not read, so its NaNs stay out.
    return result if beta == 0 else b.add(result, b.broadcast_to(scaled(bias, beta), result.shape))


@lowers("einsum")
def einstein_sum(c: Call, equation: str, tensors: Sequence[Value], *_: Any) -> Value:
    return einsum(c.b, equation, [c.b.cast(x, c.dtype) for x in tensors])
