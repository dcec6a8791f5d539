"""Loop splitting and coalescing: chooses a nest's axes so that its index expressions are linear."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from anyshape.dims import Shape, Size, exact_quotient, terms_of
from anyshape.loops import Axis, Load, Nest, Store, TermBuilder
from anyshape.loops.access import linear_in, local_calls, stride_along
from anyshape.loops.terms import Reduce, axes_of, walk
from anyshape.primitives.views import reshaped_index

_MOST_ATTEMPTS = 8
_WHOLE_VECTORS = 16

# (index into the shape, all axes of the nest) -> what is stored there
Body = Callable[[Shape, tuple[Axis, ...]], Sequence[Store]]


def nest_over(
    terms: TermBuilder,
    shape: Shape,
    body: Body,
    outer: Sequence[Axis] = (),
    own: Sequence[Axis] = (),
) -> Nest:
    """A nest over the axes `own`, and then over `shape`. A template binds the axes `outer`.

    An axis is split where the body divides it, as for the heads of a row. Neighbouring axes are
    merged where the body walks through them as one, so that short rows still fill vectors.
    """
    extents = [size for size in shape if size != 1]
    tried: list[list[Size]] = []
    while True:
        tried.append(extents)
        axes, index = terms.domain(extents, [*outer, *own])
        stores = body(
            reshaped_index(index, tuple(extents), shape, terms.facts), (*outer, *own, *axes)
        )
        better = _split(axes, stores) or _merged(axes, stores)
        if better is None or better in tried or len(tried) == _MOST_ATTEMPTS:
            return Nest((*own, *axes), tuple(stores))
        extents = better


def _split(axes: Sequence[Axis], stores: Sequence[Store]) -> list[Size] | None:
    extents = [axis.extent for axis in axes]
    for call in (c for term in walk(stores) for size in term.sizes for c in local_calls(size)):
        if call.function in ("floordiv", "mod"):
            dividend, divisor = call.args
            for position, axis in enumerate(axes):
                parts = linear_in(dividend, axis)
                inner = (
                    exact_quotient(divisor, parts[0]) if parts and not axes_of([divisor]) else None
                )
                count = None if inner is None or inner == 1 else exact_quotient(axis.extent, inner)
                if (
                    inner is not None
                    and count not in (None, 1)
                    and _is_plain(inner)
                    and _is_plain(count)
                ):
                    return [*extents[:position], count, inner, *extents[position + 1 :]]
    return None


def _is_plain(size: Size | None) -> bool:
    """Whether `size` is surely a valid extent: a positive number times sizes of the model."""
    return (
        size is not None and not axes_of([size]) and all(factor > 0 for _, factor in terms_of(size))
    )


def _merged(axes: Sequence[Axis], stores: Sequence[Store]) -> list[Size] | None:
    terms = walk(stores)
    if len(axes) < 2 or any(isinstance(term, Reduce) for term in terms):
        return None

    # Besides the last axis, one along which a load is contiguous may hold vectors.
    offsets = [x.offset for x in terms if isinstance(x, Load) and axes[-1] in x.axes]
    for place, (outer, inner) in reversed(list(enumerate(itertools.pairwise(axes)))):
        if inner is axes[-1]:
            gains = not (isinstance(inner.extent, int) and inner.extent % _WHOLE_VECTORS == 0)
        else:
            gains = any(stride_along(offset, inner) == 1 for offset in offsets)
        pairs = ((stride_along(x, outer), stride_along(x, inner)) for t in terms for x in t.sizes)
        if gains and all(fast is not None and slow == fast * inner.extent for slow, fast in pairs):
            extents = [axis.extent for axis in axes]
            return [*extents[:place], outer.extent * inner.extent, *extents[place + 2 :]]
    return None
