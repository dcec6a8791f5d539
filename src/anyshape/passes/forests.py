"""A forest as whole-tensor operations: each step takes every row one level down every tree."""

from __future__ import annotations

import numpy as np

from anyshape.dims import Size
from anyshape.frontends.layers.formula import Formula
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT64, INT64
from anyshape.loops.functions import identity_of
from anyshape.loops.row_kernels import CHILD, FEATURE, LOW, SPAN
from anyshape.primitives import GraphBuilder, build_loop
from anyshape.primitives.forest import Forest
from anyshape.primitives.regions import Turn


def forest_by_levels(
    b: GraphBuilder, op: Forest, *operands: Value, has_float64: bool = False
) -> Value:
    """Votes add up in float64 where the device has it, so that a tie stays one."""
    keys, nodes, votes, firsts = operands

    def field(r: GraphBuilder, places: Value, column: int) -> Formula:
        return Formula(r, r.gather(r.squeeze(r.slice(nodes, 1, column, 1), [1]), places))

    def descend(r: GraphBuilder, _: Size, states: list[Value]) -> Turn:
        low, span, feature, child = (field(r, states[0], n) for n in (LOW, SPAN, FEATURE, CHILD))
        above = Formula(r, r.gather(keys, feature.value, 1, batch_dims=1)) - low
        sign = np.iinfo(keys.dtype).min  # flipping it makes a signed comparison unsigned
        is_outside = above.apply("bit_xor", sign) > span.apply("bit_xor", sign)
        return r.constant(True), [(child.to(INT64) + is_outside.to(INT64)).value], []

    roots = b.broadcast_to(b.iota(op.trees), (keys.shape[0], op.trees))
    chosen = field(b, build_loop(b, op.depth, [roots], descend)[0], LOW).value
    weights = Formula(b, b.gather(votes, chosen))
    if votes.shape[1] != op.targets:
        target = Formula(b, b.unsqueeze(b.gather(firsts, chosen), [2])).to(INT64)
        is_voted = target.apply("eq", b.iota(op.targets))
        weights = is_voted.choose(weights, identity_of(op.kind, votes.dtype))
    wide = FLOAT64 if has_float64 and op.kind == "sum" else votes.dtype
    return weights.to(wide).reduce(op.kind, 1, keepdims=False).to(votes.dtype).value
