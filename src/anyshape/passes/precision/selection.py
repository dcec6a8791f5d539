"""Finds the matmuls and the embedding tables of a graph that are worth rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from anyshape.fusion.patterns import Patterns
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import BOOL, FLOAT32, is_float, is_integer, widened
from anyshape.loops.terms import postorder
from anyshape.passes.weight_packing import chosen_from_constants, quantized_weights
from anyshape.primitives.control import Control
from anyshape.primitives.indexing import Gather
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.row_quantization import LONGEST_INT16_ROW, ROW_UNIT
from anyshape.primitives.views import Slice, unbroadcast

# With fewer terms or columns, rounding a row takes longer than it saves.
_FEWEST_TERMS, _FEWEST_COLUMNS = 48, 48
_MOST_EXPERTS = 1024
_FEWEST_TABLE_ROWS = 1024


class Linear(NamedTuple):
    """A matmul by static `weights`, or by the member of that stack which `choice` slices."""

    node: Node
    weights: Value
    choice: Slice | None
    is_last: bool  # no other matmul follows it


def find_linears(graph: Graph) -> list[Linear]:
    users, found = graph.users(), []
    for node in graph.nodes:
        if not isinstance(node.op, MatMul) or node.results[0].is_static:
            continue
        left, right = node.operands
        chosen = chosen_from_constants(right)
        weights, choice = (chosen.operands[0], chosen.op) if chosen else (unbroadcast(right), None)
        if left.dtype != FLOAT32 or not weights.is_static or quantized_weights(weights):
            continue
        terms, columns = weights.shape[-2:]
        assert isinstance(terms, int) and isinstance(columns, int)
        if terms < _FEWEST_TERMS or columns < _FEWEST_COLUMNS or 0 in (*left.shape, *right.shape):
            continue
        following = list(_up_to_matmuls(node, users))
        if columns <= _MOST_EXPERTS and any(map(_selects, following)):
            continue  # a router: a small error would choose other experts
        is_last = not any(_is_matmul(x) or x.op.regions for x in following)
        assert choice is None or isinstance(choice, Slice)
        found.append(Linear(node, weights, choice, is_last))
    return found


def find_lookups(graph: Graph, is_rounded: Callable[[Node], bool]) -> list[Node]:
    """The gathers from tables whose rows go on to a rounded matmul.

    That leaves out tables of masks and of rotary angles, which go to attention first.
    """
    users = graph.users()
    return [
        node
        for node in graph.nodes
        if isinstance(node.op, Gather) and (node.op.axis, node.op.batch_dims) == (0, 0)
        if _is_table(node.operands[0]) and not node.results[0].is_static
        if any(map(is_rounded, _up_to_matmuls(node, users)))
    ]


def find_scores(graph: Graph) -> set[Node]:
    """The first matmuls of the attentions whose heads are whole vectors deep."""
    depths = range(2 * ROW_UNIT, LONGEST_INT16_ROW + 1, ROW_UNIT)
    return {
        scores.producer
        for scores in (match.scores for match in Patterns(graph).attentions())
        if scores.producer and scores.dtype == FLOAT32 and scores.operands[0].shape[-1] in depths
    }


def _is_table(x: Value) -> bool:
    if not (x.is_static and x.rank == 2 and is_float(x.dtype) and widened(x.dtype) == FLOAT32):
        return False
    rows, width = x.shape
    assert isinstance(rows, int) and isinstance(width, int)
    return rows >= _FEWEST_TABLE_ROWS and width >= _FEWEST_TERMS


def _up_to_matmuls(start: Node, users: dict[Value, list[Node]]) -> Iterator[Node]:
    """The nodes that follow from `start`, as far as the next matmuls."""

    def following(node: Node) -> list[Node]:
        stops = node is not start and _is_matmul(node)
        results = [x for x in node.results if is_float(x.dtype) or x.dtype == BOOL]
        return [] if stops else [user for result in results for user in users[result]]

    return (node for node in postorder([start], following) if node is not start)


def _is_matmul(node: Node) -> bool:
    return isinstance(node.op, MatMul)


def _selects(node: Node) -> bool:
    """Whether `node` makes integers of floats, as the keys of a sort and an argmax do."""
    if isinstance(node.op, Control) and any(is_integer(x.dtype) for x in node.operands):
        return False  # it has been told where the rows go
    return any(is_integer(x.dtype) for x in node.results)
