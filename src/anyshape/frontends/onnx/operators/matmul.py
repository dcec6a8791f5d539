"""Converters for matmuls: MatMul, Gemm and Einsum."""

from __future__ import annotations

from anyshape.frontends.layers.einsum import einsum
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT64, is_float, widened


@converter("MatMul")
def matmul(n: NodeContext) -> Value:
    return n.rounded(n.b.matmul(n[0], n[1], widens=True), n[0].dtype)


@converter("Gemm")
def gemm(n: NodeContext) -> Value:
    b = n.b
    left, right = (
        b.moveaxis(x, -1, -2) if n.flag(name) and x.rank > 1 else x
        for x, name in ((n[0], "transA"), (n[1], "transB"))
    )
    alpha, beta = n.real("alpha", 1.0), n.real("beta", 1.0)
    whole = alpha.is_integer() and beta.is_integer()
    dtype = widened(left.dtype) if is_float(left.dtype) or whole else FLOAT64

    def scaled(x: Value, factor: float) -> Value:
        return b.cast(x, dtype) if factor == 1 else b.mul(b.cast(x, dtype), factor)

    result = scaled(b.matmul(left, right, widens=True), alpha)
    if (bias := n.optional(2)) and beta != 0:
        result = b.add(result, b.broadcast_to(scaled(bias, beta), result.shape))
    return n.rounded(result, left.dtype)


@converter("Einsum")
def einstein_sum(n: NodeContext) -> Value:
    return n.rounded(einsum(n.b, n.text("equation"), n.operands), n[0].dtype)
