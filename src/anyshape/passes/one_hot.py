"""A matmul of one-hot rows only picks rows of its weights. TensorFlow and JAX embed tokens so."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import INT32, INT64, is_float
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder, uniform_number
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Cast, Elementwise
from anyshape.primitives.views import behind_reshapes, unbroadcast


def gather_one_hot_rows(graph: Graph) -> Graph:
    def rule_for(region: Graph) -> Rule | None:
        matmuls = (node for node in region.nodes if isinstance(node.op, MatMul))
        return _rule if any(_comparison(node.operands[0]) for node in matmuls) else None

    return rewrite(graph, rule_for, SimplifyingBuilder)


def _comparison(rows: Value) -> Value | None:
    """The equality of integers that `rows` holds as zeros and ones."""
    x = behind_reshapes(rows)
    chooses = x.op == Elementwise("select") and list(map(uniform_number, x.operands[1:])) == [1, 0]
    if not (chooses or isinstance(x.op, Cast)) or x.shape[-1:] != rows.shape[-1:]:
        return None
    test = x.operands[0]
    return (
        test if test.op == Elementwise("eq") and test.operands[0].dtype in (INT32, INT64) else None
    )


def _rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
    if not isinstance(node.op, MatMul) or not (test := _comparison(operands[0])):
        return None
    rows, weights = operands
    if not (weights.is_static and weights.rank == 2 and is_float(weights.dtype) and weights.count):
        return None
    depth = weights.shape[0]
    positions, indices = sorted(map(unbroadcast, test.operands), key=lambda x: x.shape[-1] == 1)
    if not positions.is_static or (positions.count, indices.shape[-1]) != (depth, 1):
        return None
    counted, table = b.known(positions), b.known(weights)
    if counted is None or (counted != np.arange(counted.size)).any():
        return None
    if table is None or not np.isfinite(table).all():  # 0 times infinity would make every row NaN
        return None
    indices = b.reshape(b.broadcast_to(indices, (*test.shape[:-1], 1)), rows.shape[:1])
    is_inside = b.apply("and", b.apply("le", 0, indices), b.apply("lt", indices, depth))
    picked = b.gather(weights, b.where(is_inside, indices, 0))
    return b.where(b.unsqueeze(is_inside, [1]), picked, 0)
