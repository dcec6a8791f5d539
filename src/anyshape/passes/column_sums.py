"""Sums many rows in two stages, as for the gradient of a bias or a batch norm's statistics.

In one stage, each vector of columns would walk through all rows, and few columns use one thread.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.dims import ceildiv, le, product
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import is_float, widened
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import Copy, Transpose

_PART = 64  # rows
_FEWEST_ROWS = 16 * _PART
_COLUMNS = range(8, 1 << 15)  # more are work enough for all threads


def split_column_sums(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for)


def _rule_for(graph: Graph) -> Rule | None:
    sums = {node for node in graph.nodes if _sums_rows(graph, node)}

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if node not in sums:
            return None
        assert isinstance(node.op, Reduce)
        (x,), count = operands, len(node.op.axes)
        x = x.operands[0] if isinstance(x.op, Transpose) else x
        rows, columns = x.shape[:count], x.shape[count:]
        if sum(size != 1 for size in rows) < 2:
            parts, flat = ceildiv(product(rows), _PART), b.reshape(x, (product(rows), *columns))
            whole = b.pad(flat, 0, 0, b.facts.simplify(parts * _PART - product(rows)))
            x, count = b.reshape(whole, (parts, _PART, *columns)), 2
        last = max(axis for axis in range(count) if x.shape[axis] != 1)
        partial = b.emit(Copy(), b.reduce("sum", x, [last]))
        flat = b.reshape(partial, (product(partial.shape[:count]), *columns))
        return b.reshape(b.reduce("sum", flat, [0]), node.results[0].shape)

    return rule if sums else None


def _sums_rows(graph: Graph, node: Node) -> bool:
    """Whether it sums the leading axes of its operand, or of what that transposes."""
    if not isinstance(node.op, Reduce) or node.op.kind != "sum":
        return False
    (x,), (result,), axes = node.operands, node.results, node.op.axes
    order = x.op.order if isinstance(x.op, Transpose) else range(x.rank)
    kept = [order[axis] for axis in range(x.rank) if axis not in axes]
    rows = product(x.shape[axis] for axis in axes)
    return (
        kept == list(range(len(axes), x.rank))
        and is_float(x.dtype)
        and x.dtype == widened(x.dtype)
        and not x.is_weight
        and 0 not in x.shape
        and isinstance(result.count, int)
        and result.count in _COLUMNS
        and not (isinstance(x.op, MatMul) and x.rank > 2)  # the parts of a split matmul
        and not graph.facts.proves(le(rows, _FEWEST_ROWS))
    )
