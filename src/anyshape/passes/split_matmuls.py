"""Splits the long sum of a matmul with a small result, so that threads can share it.

The whole parts become a batch of matmuls, whose results join the matmul of the rest. Their number
follows from the sizes alone, and is 0 for a short sum or a large result.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.dims import Facts, Size, floordiv, le, product
from anyshape.fusion.patterns import attention_matmuls
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import is_float
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul

_PART = 512  # terms
_SHORTEST_SUM = 8 * _PART
_LARGEST_RESULT = 256 * 512


def split_long_matmuls(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for)


def _rule_for(graph: Graph) -> Rule | None:
    parts = {node: count for node in graph.nodes if (count := _parts(graph.facts, node)) != 0}
    if not parts:
        return None
    in_attention = attention_matmuls(graph)

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if node not in parts or node.results[0] in in_attention:
            return None
        left, right = (b.reshape(x, x.shape[-2:]) for x in operands)
        return b.reshape(_split(b, left, right, parts[node]), node.results[0].shape)

    return rule


def _parts(facts: Facts, node: Node) -> Size:
    """A batch has tasks enough, and so have the rows that meet a weight."""
    if not isinstance(node.op, MatMul):
        return 0
    (left, right), (result,) = node.operands, node.results
    if not is_float(left.dtype) or right.is_weight or product(left.shape[:-2]) != 1:
        return 0
    terms = left.shape[-1]
    conditions = le(_SHORTEST_SUM, terms), le(result.count, _LARGEST_RESULT)
    if any(facts.prove(condition) is False for condition in conditions):
        return 0
    return facts.simplify(product(each.truth for each in conditions) * floordiv(terms, _PART))


def _split(b: GraphBuilder, left: Value, right: Value, parts: Size) -> Value:
    (rows, terms), columns, whole = left.shape, right.shape[1], parts * _PART
    lefts = b.moveaxis(b.reshape(b.slice(left, 1, 0, whole), (rows, parts, _PART)), 1, 0)
    rights = b.reshape(b.slice(right, 0, 0, whole), (parts, _PART, columns))
    total = b.reduce("sum", b.emit(MatMul(), lefts, rights), [0], keepdims=False)
    if (rest := b.facts.simplify(terms - whole)) == 0:
        return total
    last = b.emit(MatMul(), b.slice(left, 1, whole, rest), b.slice(right, 0, whole, rest))
    return b.add(last, total)
