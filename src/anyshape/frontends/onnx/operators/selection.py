"""Converters for operators with data-dependent shapes: NonZero, Compress and Unique."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.frontends.layers.indexing import distinct, nonzero_places, true_positions
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL


@converter("NonZero")
def non_zero(n: NodeContext) -> Value:
    return nonzero_places(n.b, n[0])


def _along_axis(n: NodeContext) -> tuple[Value, int]:
    x = n[0]
    if n.has("axis"):
        return x, n.b.axis(n.integer("axis"), x.rank)
    return n.b.reshape(x, (x.count,)), 0


@converter("Compress")
def compress(n: NodeContext) -> Value:
    b, (x, axis), mask = n.b, _along_axis(n), n[1]
    n.expect(mask.rank == 1 and mask.dtype == BOOL, "the condition must be a boolean vector")
    mask = b.slice(mask, 0, 0, n.facts.simplify(dims.minimum(mask.shape[0], x.shape[axis])))
    return b.gather(x, true_positions(b, mask), axis)


@converter("Unique")
def unique(n: NodeContext) -> Sequence[Value]:
    b, (x, axis) = n.b, _along_axis(n)
    return distinct(b, x, axis, n.flag("sorted", True))
