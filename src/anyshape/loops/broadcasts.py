"""Makes the broadcasts of scalars explicit, so that operands have their consumer's view."""

from __future__ import annotations

from collections.abc import Iterable

from anyshape.dims import Facts
from anyshape.loops.terms import Broadcast, Store, Term, walk
from anyshape.loops.views import View


def broadcast_scalars(roots: Iterable[Term], facts: Facts) -> int:
    """Rewires the terms in place and returns how many broadcasts it inserted.

    A scalar whose consumers have the views A, B, C and A gets three. Broadcasts and stores take
    scalars as they are, which also makes the pass idempotent.
    """
    made: dict[Term, list[tuple[View, Broadcast]]] = {}

    def spread(scalar: Term, view: View) -> Broadcast:
        groups = made.setdefault(scalar, [])
        for known, broadcast in groups:
            if known.provably_equals(view, facts):
                return broadcast
        groups.append((view, Broadcast(scalar.dtype, view, (scalar,))))
        return groups[-1][1]

    for consumer in walk(roots):
        view = consumer.view
        if view is not None and view.axes and not isinstance(consumer, Broadcast | Store):
            consumer.operands = tuple(
                spread(operand, view) if operand.view and not operand.axes else operand
                for operand in consumer.operands
            )
    return sum(map(len, made.values()))
