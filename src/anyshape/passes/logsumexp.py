"""Stabilizes logsumexp: keeps the small terms of `log(sum(exp(x - max(x))))`, in any spelling.

The maximum adds exactly 1 to that sum, which rounds away every term below the dtype's precision.
A confident prediction would get a log probability, and so a loss, of exactly 0.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import is_float, widened
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.primitives import GraphBuilder
from anyshape.primitives.pointwise import Cast, Elementwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import Reshape, unbroadcast

_EXP, _LOG, _SUB = map(Elementwise, ("exp", "log", "sub"))


def stabilize_logsumexp(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for)


def _rule_for(graph: Graph) -> Rule | None:
    found = any(node.op == _LOG and _shifted_sum(node.operands[0]) for node in graph.nodes)
    return _rule if found else None


def _rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
    if node.op != _LOG or not (match := _shifted_sum(total := operands[0])):
        return None
    shifted, weights, axes = match
    return b.reshape(b.cast(b.log_of_total(shifted, weights, axes), total.dtype), total.shape)


def _shifted_sum(x: Value) -> tuple[Value, Value, tuple[int, ...]] | None:
    """`shifted`, its `exp` and the axes, if `x` is `sum(exp(shifted))` of some `y - max(y)`."""
    total = _unwidened(x.operands[0] if isinstance(x.op, Reshape) else x)
    if not isinstance(total.op, Reduce) or total.op.kind != "sum":
        return None
    (weights,), axes = total.operands, total.op.axes
    if (exp := _unwidened(weights)).op != _EXP or (shifted := exp.operands[0]).op != _SUB:
        return None
    source, peak = shifted.operands[0], _unwidened(unbroadcast(shifted.operands[1]))
    is_peak = peak.op in (Reduce("max", axes), Reduce("max_number", axes))
    fits = is_peak and source in (peak.operands[0], _unwidened(peak.operands[0]))
    return (shifted, weights, axes) if fits else None


def _unwidened(x: Value) -> Value:
    """`x` without the cast that surrounds a reduction of 16-bit floats."""
    if isinstance(x.op, Cast) and is_float(x.dtype):
        (source,) = x.operands
        return source if widened(source.dtype) == widened(x.dtype) else x
    return x
