"""Lowerings of matmuls: linear, addmm, grouped matmul and einsum."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any

from anyshape.frontends.aten.calls import Call, Number, lowers
from anyshape.frontends.extensions import NodeCall, find_extension
from anyshape.frontends.layers.einsum import einsum
from anyshape.frontends.layers.linear import linear
from anyshape.graph import Value
from anyshape.primitives.views import Transpose


@lowers("matmul mm bmm mv dot")
def matmul(c: Call, x: Value, y: Value) -> Value:
    return c.b.matmul(x, y)


@lowers("linear")
def linear_layer(c: Call, x: Value, weights: Value, bias: Value | None) -> Value:
    return linear(c.b, x, c.b.moveaxis(weights, 0, -1), bias)


@lowers("addmm baddbmm addmv")
def addmm(c: Call, bias: Value, x: Value, y: Value, beta: Number, alpha: Number) -> Value:
    b = c.b

    def scaled(term: Value, factor: Number) -> Value:
        return term if factor == 1 else b.mul(term, c.tensor(factor, term.dtype))

    result = scaled(b.matmul(x, y, widens=True), alpha)
    if beta == 0:  # the bias is not read, so its NaNs stay out
        return result
    return b.add(result, b.broadcast_to(scaled(b.cast(bias, result.dtype), beta), result.shape))


@lowers("_grouped_mm transformers::grouped_mm_fallback")
def grouped_matmul(c: Call, x: Value, weights: Value, ends: Value | None, *_: Any) -> Value:
    """Multiplies each consecutive group of rows by its own matrix. Rows past the last give 0."""
    b = c.b
    if ends is None:
        return b.matmul(x, weights)
    if (x.rank, weights.rank) == (2, 2):  # the groups are of the terms
        return _grouped_sums(c, b.moveaxis(x, 0, 1), weights, ends)
    if (x.rank, weights.rank) != (2, 3):
        c.unsupported("a grouped product of columns")
    return _apply(c, "grouped_matmul", x, weights, ends)


@lowers("transformers::grouped_mm_fallback_backward")
def grouped_matmul_backward(
    c: Call, x: Value, weights: Value, ends: Value, gradient: Value
) -> list[Value]:
    of_rows = grouped_matmul(c, gradient, c.b.moveaxis(weights, 1, 2), ends)
    if isinstance(weights.op, Transpose):  # so that the gradient lies in memory as the weights do
        return [of_rows, c.b.moveaxis(_grouped_sums(c, gradient, x, ends), 1, 2)]
    return [of_rows, _grouped_sums(c, x, gradient, ends)]


def _grouped_sums(c: Call, x: Value, y: Value, ends: Value) -> Value:
    return _apply(c, "grouped_matmul_grad", x, y, ends)


def _apply(c: Call, name: str, *inputs: Value) -> Value:
    extension = find_extension(name)
    assert extension is not None
    return extension(c.b, NodeCall(name, inputs, {}, None))[0]


@lowers("_trilinear")
def trilinear(c: Call, x: Value, y: Value, z: Value, *axes: Any) -> Value:
    """Lowers the operator behind `nn.Bilinear`.

    `axes` lists the axes that each factor lacks, then the summed axes.
    """
    rank = x.rank + len(axes[0])
    *inputs, output = (
        "".join(ascii_lowercase[a] for a in range(rank) if a not in c.b.axes(absent, rank))
        for absent in axes[:4]
    )
    return einsum(c.b, f"{','.join(inputs)}->{output}", [c.wide(factor) for factor in (x, y, z)])


@lowers("einsum")
def einstein_sum(c: Call, equation: str, tensors: Sequence[Value], *_: Any) -> Value:
    return einsum(c.b, equation, [c.b.cast(x, c.dtype) for x in tensors])
