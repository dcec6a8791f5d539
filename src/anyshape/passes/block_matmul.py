"""Selects the matmuls that a device computes with its block template."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from anyshape.fusion.patterns import attention_matmuls
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import INT8, INT32, is_float
from anyshape.passes.half_matmul import narrowed
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import BlockMatMul, MatMul
from anyshape.primitives.views import unbroadcast


def select_block_matmuls(graph: Graph, on_gpu: bool) -> Graph:
    """Marks the matmuls that are worth the template. The rest are reductions in loop nests."""
    return rewrite(graph, partial(_blocking_rule, on_gpu=on_gpu), SimplifyingBuilder)


def _blocking_rule(graph: Graph, on_gpu: bool) -> Rule:
    in_attention = attention_matmuls(graph)

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if not isinstance(node.op, MatMul) or node.results[0] in in_attention:
            return None
        left, right = operands
        if right.shape[-1] == 1 or 0 in (*left.shape, *right.shape):
            return None
        if not is_float(left.dtype):
            pair = [narrowed(b, x, INT8) for x in operands if on_gpu and x.dtype == INT32]
            if not (pair and pair[0] and pair[1]):
                return None
            left, right = pair[0], pair[1]
        # With the inner axis last, rows stay aligned however odd the number of columns is.
        transposed = left.dtype.itemsize <= 2 and unbroadcast(right).is_static
        if transposed:
            right = b.moveaxis(right, -1, -2)
        return b.emit(BlockMatMul(node.results[0].dtype, transposed), left, right)

    return rule
