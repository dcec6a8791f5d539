"""Finds attention masks that are cheaper to recompute in every layer than to materialize.

A causal mask over padded keys is a few operations on two vectors. Stored, it would be the only
part of attention whose memory grows with the square of the length.
"""

from __future__ import annotations

from collections.abc import Iterable

from anyshape.fusion.patterns import Attention
from anyshape.graph import Value
from anyshape.loops.functions import FUNCTIONS
from anyshape.loops.terms import postorder
from anyshape.primitives.pointwise import Cast, Elementwise
from anyshape.primitives.views import Broadcast, Reshape, Slice

_MOST_COST = 8


def cheap_masks(attentions: Iterable[Attention]) -> set[Value]:
    """The values that make up the cheap masks and have both a query axis and a key axis."""
    found: set[Value] = set()
    for match in attentions:
        inside = {match.scores, *match.chain}
        masks = [x for value in match.chain for x in value.operands if x not in inside]
        square = postorder(filter(_is_square, masks), lambda x: filter(_is_square, x.operands))
        costs = [_cost(value) for value in square]
        if None not in costs and sum(filter(None, costs)) <= _MOST_COST:
            found.update(square)
    return found


def _is_square(x: Value) -> bool:
    return x.rank > 1 and 1 not in x.shape[-2:] and not x.is_weight


def _cost(x: Value) -> int | None:
    if isinstance(x.op, Elementwise):
        return FUNCTIONS[x.op.function].cost
    if isinstance(x.op, Cast):
        return 1
    return 0 if isinstance(x.op, Broadcast | Reshape | Slice) else None
