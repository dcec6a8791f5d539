"""Indirect convolution: finds the contiguous runs that the rows of a left operand are made of."""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.dims import Shape, Size, floordiv, product
from anyshape.fusion.domains import nest_over
from anyshape.fusion.elements import Elements
from anyshape.graph import Value
from anyshape.graph.dtypes import INT64
from anyshape.loops import Axis, Buffer, Load, Nest, Store
from anyshape.loops.access import linear_in
from anyshape.loops.kernels import Runs
from anyshape.loops.terms import Apply, Broadcast, Literal, Term, Test, axes_of
from anyshape.primitives.views import behind_reshapes

_FEWEST_STEPS = 4  # in a shorter run, fetching its address costs more than copying it
_MOST_STEPS = 256  # a long sum is blocked for the cache, and only between runs


class _NoRunsError(Exception):
    pass


def address_runs(
    elements: Elements, left: Value, axes: tuple[Axis, ...], row: Shape, terms: int
) -> tuple[Nest, Runs] | tuple[None, None]:
    """Returns the hook that locates the longest runs of `left[row]`, if it has any.

    `axes` end in that of the rows, and a step of the micro-kernel takes so many `terms`.
    """
    for length in _lengths(left, terms):
        try:
            return _addresses(elements, left, axes, row, length), Runs(length)
        except _NoRunsError:
            continue
    return None, None


def _lengths(left: Value, terms: int) -> Iterator[int]:
    """A window's whole row is contiguous unless it is padded or dilated; a pixel always is."""
    shape, inner = behind_reshapes(left).shape, left.shape[-1]
    for size in dict.fromkeys(product(shape[axis:]) for axis in range(len(shape))):
        if isinstance(size, int) and isinstance(inner, int) and size and inner % size == 0:
            steps = range(_MOST_STEPS, _FEWEST_STEPS - 1, -1)
            yield from [n * terms for n in steps if size % (n * terms) == 0][:1]


def _unpadded(term: Term) -> tuple[Term, int | float]:
    """Looks behind padding, such as a zero point: gives a load, and what stands for it outside."""
    inner, fills, tests = term, set[int | float](), set[Size]()
    while isinstance(inner, Apply) and inner.function == "select":
        test, inner, fill = (
            x.operands[0] if isinstance(x, Broadcast) else x for x in inner.operands
        )
        if not (isinstance(test, Test) and isinstance(fill, Literal)):
            return term, 0
        fills.add(fill.value)
        tests.update(test.when)
    is_padded = isinstance(inner, Load) and len(fills) == 1 and tests == set(inner.when)
    return (inner, fills.pop()) if is_padded else (term, 0)


def _addresses(
    elements: Elements, left: Value, axes: tuple[Axis, ...], row: Shape, length: int
) -> Nest:
    terms, table = elements.terms, Buffer(INT64, "addresses")
    pitch = terms.variable(0)

    def body(index: Shape, every: tuple[Axis, ...]) -> list[Store]:
        elements.forget()
        within = terms.axis(length, set(every))
        load, fill = _unpadded(elements.at(left, (*row, index[0] * length + within.size)))
        if not isinstance(load, Load) or within in axes_of(load.when):
            raise _NoRunsError
        parts = linear_in(load.offset, within)
        if not parts or parts[0] != 1:
            raise _NoRunsError
        address = terms.address(load.buffer, parts[1], load.when, length, fill)
        return [terms.store(table, index[0] * pitch.size + axes[-1].size, address, every)]

    return nest_over(terms, (floordiv(left.shape[-1], length),), body, axes[:-1], axes[-1:])
