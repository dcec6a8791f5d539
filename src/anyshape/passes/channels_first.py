"""Swaps the operands of a small convolution from a channels-first input to such an output.

`filters.T @ patches.T` has pixels for columns, so neither tensor is transposed.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.dims import product
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Pointwise
from anyshape.primitives.views import (
    Reshape,
    Transpose,
    View,
    Window,
    moves_last_axis,
    unbroadcast,
    viewed_operand,
)

_FEWEST_PIXELS = 64  # a panel's worth
_MOST_WEIGHTS = 1 << 16  # bounds the work on empty lanes, should there be fewer
_GATHERING_COST = 8  # of packing an element of a window, against transposing one of the result


def keep_channels_first(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for, SimplifyingBuilder)


def _rule_for(graph: Graph) -> Rule | None:
    users, chosen = graph.users(), set()
    for output in graph.outputs:
        x, views = output, []
        while isinstance(x.op, Reshape | Transpose) and len(users[x.operands[0]]) == 1:
            views.append(x)
            x = x.operands[0]
        if views and moves_last_axis(output) and _spatial_rank(views[-1]):
            chosen.add(views[-1].producer)

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if node not in chosen:
            return None
        rank, (batch, *rest) = _spatial_rank(node.results[0]), node.results[0].shape
        sides, channels = rest[:rank], rest[rank:]

        def transposed(x: Value) -> Value:
            if isinstance(x.op, MatMul):
                patches, filters = x.operands
                return b.matmul(b.transpose(filters, (1, 0)), transposed(patches))
            if isinstance(x.op, Pointwise):
                return b.emit(x.op, *map(transposed, x.operands))
            return b.transpose(b.reshape(x, (batch, product(sides), x.shape[1])), (0, 2, 1))

        result = b.reshape(transposed(operands[0]), (batch, *channels, *sides))
        return b.transpose(result, (0, *range(-rank, 0), *range(1, 1 + len(channels))))

    return rule if chosen else None


def _spatial_rank(image: Value) -> int:
    """Returns the number of sides, if `image` reshapes a convolution that gains, or else 0."""
    matmul = _matmul_behind(image.operands[0]) if isinstance(image.op, Reshape) else None
    if matmul is None or matmul.rank != 2 or matmul.dtype != FLOAT32:
        return 0
    (source, filters), windows = matmul.operands, []
    while isinstance(source.op, View):
        windows += [source.op] if isinstance(source.op, Window) else []
        before, source = source, viewed_operand(source)
    if not (windows and source.op is None and moves_last_axis(before) and filters.is_weight):
        return 0
    (inner, columns), sides = filters.shape, image.shape[1 : 1 + len(windows)]
    cost = 1 if all(window.size == window.stride == 1 for window in windows) else _GATHERING_COST
    gains = (
        isinstance(inner, int)
        and isinstance(columns, int)
        and inner * cost <= columns <= _MOST_WEIGHTS // max(inner, 1)
        and product(sides) not in range(_FEWEST_PIXELS)
        and image.shape[0] * product(sides) == matmul.shape[0]
    )
    return len(windows) if gains else 0


def _matmul_behind(x: Value, steps: int = 4) -> Value | None:
    """Returns the matmul that `x` follows from, with weights and a few pointwise functions."""
    if isinstance(x.op, MatMul):
        return x
    if not (steps and isinstance(x.op, Pointwise)):
        return None
    found = {_matmul_behind(y, steps - 1) for y in x.operands if not unbroadcast(y).is_weight}
    return found.pop() if len(found) == 1 else None
