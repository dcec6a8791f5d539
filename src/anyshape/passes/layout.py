"""Packs the right operands of matrix products into the panels that the micro-kernel streams.

Packing is ordinary views and a copy. So constant weights are packed in init like all that is
static, and other operands by a kernel that fuses with whatever computes them.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.dims import ceildiv
from anyshape.graph import DType, Graph, Node, Value
from anyshape.graph.dtypes import INT8, INT32, UINT8
from anyshape.passes.narrow_weights import exact_storage
from anyshape.passes.patterns import Patterns
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import unbroadcast
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul, PanelMatMul
from anyshape.primitives.pointwise import Cast
from anyshape.primitives.views import Copy
from anyshape.target import Target
from anyshape.tiling.matmul import matmul_tile, terms_per_step


def pack_products(graph: Graph, target: Target) -> Graph:
    def rule_for(region: Graph) -> Rule:
        attentions = Patterns(region).attentions()
        in_attention = {value for match in attentions for value in (match.scores, match.result)}

        def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
            if not isinstance(node.op, MatMul) or node.results[0] in in_attention:
                return None
            left, right = operands
            return None if _is_plain_reduction(left, right) else _packed(b, left, right, target)

        return rule

    return rewrite(graph, rule_for)


def _is_plain_reduction(left: Value, right: Value) -> bool:
    """Where no packed element would be used twice, a loop nest does better."""
    one_pass = left.shape[-2] == 1 and not right.is_static
    return one_pass or right.shape[-1] == 1 or 0 in (*left.shape, *right.shape)


def _packed(b: GraphBuilder, left: Value, right: Value, target: Target) -> Value:
    dtype, (*batch, inner, columns) = left.dtype, right.shape
    if unbroadcast(right).shape[-2:] == (inner, columns):
        right = unbroadcast(right)
    if (left_bytes := _bytes_of(b, left, UINT8)) and (right_bytes := _bytes_of(b, right, INT8)):
        left, right = left_bytes, right_bytes
    else:
        right = b.cast(right, exact_storage(right, target))
    width, group = (
        matmul_tile(target, dtype.itemsize, columns).width,
        terms_per_step(right.dtype.itemsize),
    )
    count, steps = ceildiv(columns, width), ceildiv(inner, group)
    missing = b.facts.simplify(steps * group - inner)
    padded = b.pad(b.pad(right, -1, 0, b.facts.simplify(count * width - columns)), -2, 0, missing)
    cut = b.reshape(padded, (*right.shape[:-2], steps, group, count, width))
    panels = b.emit(Copy(), b.transpose(cut, (*range(right.rank - 2), -2, -4, -1, -3)))
    spread = b.broadcast_to(panels, (*batch, count, steps, width, group))
    return b.emit(PanelMatMul(columns, dtype), b.pad(left, -1, 0, missing), spread)


def _bytes_of(b: GraphBuilder, x: Value, dtype: DType) -> Value | None:
    """The bytes that the int32 tensor `x` was cast from."""
    source = unbroadcast(x)
    if x.dtype == INT32 and isinstance(source.op, Cast) and source.operands[0].dtype == dtype:
        return b.broadcast_to(source.operands[0], x.shape)
    return None
