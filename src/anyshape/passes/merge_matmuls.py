"""Merges the matmuls of one operand with several weights, such as Q, K and V, into one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anyshape.dims import total
from anyshape.graph import DType, Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32, is_float, widened
from anyshape.passes.rewrite import Rule, remade, rewrite
from anyshape.passes.weight_packing import quantized_weights
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Cast, Elementwise, Pointwise
from anyshape.primitives.views import Broadcast, Reshape, unbroadcast

_MOST_SIBLINGS = 8


@dataclass(frozen=True)
class _Linear:
    weights: Value
    bias: Value | None
    result: Value
    origin: str

    @property
    def sum_type(self) -> DType:
        return (self.bias or self.result).dtype


def merge_matmuls(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for)


def _linear(matmul: Value, users: dict[Value, list[Node]]) -> _Linear | None:
    """Matches a matmul and its bias. One with more pointwise work keeps that as its epilogue."""
    weights, bias, result = matmul.operands[1], None, matmul
    if not weights.is_static or matmul.rank != 2 or not is_float(matmul.dtype):
        return None
    if quantized_weights(weights):  # merged, they would be packed as float32
        return None
    result = _rounded(result, users)
    if len(users[result]) == 1 and users[result][0].op == Elementwise("add"):
        add = users[result][0]
        other = unbroadcast(add.operands[add.operands[0] is result])
        if other.is_static and other.shape[0] == 1:
            bias, result = other, _rounded(add.results[0], users)
    if any(isinstance(user.op, Pointwise) for user in users[result]) or _enters_region(
        result, users
    ):
        return None
    return _Linear(weights, bias, result, matmul.producer.origin if matmul.producer else "")


def _enters_region(x: Value, users: dict[Value, list[Node]]) -> bool:
    """A loop or a branch takes dense operands, so a slice of a merged result would be copied."""
    return any(
        user.op.regions or (isinstance(user.op, Reshape) and _enters_region(user.results[0], users))
        for user in users[x]
    )


def _rounded(x: Value, users: dict[Value, list[Node]]) -> Value:
    """Returns the cast of `x` to a 16-bit float if that is its only use, or else `x`."""
    if len(users[x]) == 1 and isinstance(users[x][0].op, Cast) and x.dtype == FLOAT32:
        (result,) = users[x][0].results
        return result if widened(result.dtype) == FLOAT32 else x
    return x


def _rule_for(graph: Graph) -> Rule | None:
    users = graph.users()
    families: dict[tuple[Value, DType, DType], list[_Linear]] = {}
    for node in graph.nodes:
        if isinstance(node.op, MatMul) and (linear := _linear(node.results[0], users)):
            kind = node.operands[0], linear.sum_type, linear.result.dtype
            families.setdefault(kind, []).append(linear)
    merged = {
        linear.result: (left, family)
        for (left, _, _), family in families.items()
        if 1 < len(family) <= _MOST_SIBLINGS
        for linear in family
    }
    new_left: dict[Value, Value] = {}

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if isinstance(node.op, MatMul):
            new_left[node.operands[0]] = operands[0]
        if node.results[0] not in merged:
            return None
        left, family = merged[node.results[0]]
        widths = [linear.weights.shape[1] for linear in family]
        weights = b.concat([remade(b, linear.weights) for linear in family], 1)
        b.facts.origin = "\n".join(linear.origin for linear in family)
        matmul = MatMul(widens=left.dtype != widened(left.dtype))
        whole = b.cast(b.emit(matmul, new_left[left], weights), family[0].sum_type)
        if any(linear.bias for linear in family):
            biases = [  # adding -0.0 changes no number
                b.full((1, n), remade(b, linear.bias) if linear.bias else -0.0, whole.dtype)
                for linear, n in zip(family, widths, strict=True)
            ]
            whole = b.add(whole, b.emit(Broadcast(whole.shape), b.concat(biases, 1)))
        whole = b.cast(whole, family[0].result.dtype)
        b.facts.origin = node.origin
        position = next(n for n, linear in enumerate(family) if linear.result is node.results[0])
        return b.slice(whole, 1, total(widths[:position]), widths[position])

    return rule if merged else None
