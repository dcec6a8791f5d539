"""Indirect convolution: finds the contiguous runs that the rows of a left operand are made of."""

from __future__ import annotations

import math
from collections.abc import Iterator

from anyshape.dims import Shape, Size, exact_quotient, floordiv, product
from anyshape.fusion.domains import nest_over
from anyshape.fusion.elements import Elements
from anyshape.graph import Value
from anyshape.graph.dtypes import INT64
from anyshape.loops import Axis, Buffer, Load, Nest, Store, TermBuilder
from anyshape.loops.access import linear_in
from anyshape.loops.kernels import Runs
from anyshape.loops.terms import Apply, Literal, Term, Test
from anyshape.loops.terms import Broadcast as Spread
from anyshape.primitives.views import Concat, View, behind_reshapes, viewed_operand

_FEWEST_STEPS = 3  # in a shorter run, fetching its address costs more than copying it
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
    """Tries a window's whole row, a pixel, and then the pieces that a pixel is joined from."""
    shape, inner = behind_reshapes(left).shape, left.shape[-1]
    sizes = [*(product(shape[axis:]) for axis in range(len(shape))), _joined_width(left)]
    for size in dict.fromkeys(sizes):
        if isinstance(size, int) and isinstance(inner, int) and size and inner % size == 0:
            steps = range(_MOST_STEPS, _FEWEST_STEPS - 1, -1)
            yield from [n * terms for n in steps if size % (n * terms) == 0][:1]


def _joined_width(x: Value) -> int:
    """Returns the `common_width` of the nearest concatenation that `x` views, or else 0."""
    while isinstance(x.op, View) and not common_width(x):
        x = viewed_operand(x)
    return common_width(x)


def common_width(x: Value) -> int:
    """If `x` joins tensors along its last axis, returns what divides their widths, or else 0."""
    widths = [piece.shape[-1] for piece in x.operands] if x.op == Concat(x.rank - 1) else []
    return math.gcd(*(width if isinstance(width, int) else 1 for width in widths))


def _address(terms: TermBuilder, element: Term, within: Axis, length: int) -> Term:
    """Returns where the run starts whose `element` this is."""

    def for_whole_run(size: Size) -> Size:
        match linear_in(size, within):
            case (0, base):
                return base
            case (1 | -1 as step, base) if exact_quotient(base + (step == -1), length) is not None:
                return base
        raise _NoRunsError

    match element:
        case Literal():
            return terms.padding(element, length)
        case Load(buffer=buffer) if (parts := linear_in(element.offset, within)) and parts[0] == 1:
            return terms.address(buffer, parts[1], tuple(map(for_whole_run, element.when)), length)
        case Apply(function="select"):
            test, *pieces = (
                x.operands[0] if isinstance(x, Spread) else x for x in element.operands
            )
            if isinstance(test, Test):
                then, otherwise = (_address(terms, piece, within, length) for piece in pieces)
                return terms.choose(tuple(map(for_whole_run, test.when)), then, otherwise)
    raise _NoRunsError


def _addresses(
    elements: Elements, left: Value, axes: tuple[Axis, ...], row: Shape, length: int
) -> Nest:
    terms, table = elements.terms, Buffer(INT64, "addresses")
    pitch = terms.variable(0)

    def body(index: Shape, every: tuple[Axis, ...]) -> list[Store]:
        elements.forget()
        within = terms.axis(length, set(every))
        element = elements.at(left, (*row, index[0] * length + within.size))
        address = _address(terms, element, within, length)
        return [terms.store(table, index[0] * pitch.size + axes[-1].size, address, every)]

    return nest_over(terms, (floordiv(left.shape[-1], length),), body, axes[:-1], axes[-1:])
