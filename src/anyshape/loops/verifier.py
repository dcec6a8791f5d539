"""The kernel IR's verifier: the invariants that back ends rely on."""

from __future__ import annotations

from collections.abc import Iterable

from anyshape.dims import Facts
from anyshape.loops.terms import Broadcast, Reduce, Store, Term, walk


def verify_terms(roots: Iterable[Term], facts: Facts) -> None:
    """Raises AssertionError unless every operand has the view that its consumer needs."""
    for term in walk(roots):
        name = type(term).__name__
        if term.view is None:
            raise AssertionError(f"a {name} has no view")
        for operand in term.operands:
            assert operand.view is not None
            if isinstance(term, Broadcast):
                fits = operand.axes <= term.axes and operand.dtype == term.dtype
            elif isinstance(term, Reduce):
                fits = operand.axes == term.axes | {term.axis}
            else:
                stored_scalar = isinstance(term, Store) and not operand.axes
                fits = stored_scalar or operand.view.provably_equals(term.view, facts)
            if not fits:
                raise AssertionError(
                    f"a {name} over {term.view} has an operand over {operand.view}"
                )
