"""Chooses how a nest uses vectors: along which axis, and how the accesses across it are made."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from anyshape.dims import Call, estimate
from anyshape.loops.access import LONGEST_STRIDE, is_contiguous, is_plain, stride_along
from anyshape.loops.functions import FUNCTIONS
from anyshape.loops.kernels import Nest
from anyshape.loops.terms import (
    Address,
    Apply,
    Broadcast,
    Literal,
    Load,
    Reduce,
    Store,
    Term,
    axes_of,
    loaded_positions,
    walk,
)
from anyshape.loops.views import Axis

JAM = 4
_LANES = 16  # of a typical vector
_LONGEST_INTERLEAVED = 8
_MOST_UNROLLED_COST = 256
_MOST_TRANSPOSED = 8  # each takes a tile of the stack
_LONGEST_WINDOW = 64
_TRANSPOSING_COST, _FOLDING_COST, _GATHERING_COST = 4, 16, 20


class Vectorization(NamedTuple):
    """The vector `axis`, and at most one other that works together with it."""

    axis: Axis | None
    across: Axis | None = None  # accesses along it go through tiles, transposed in registers
    interleaved: Axis | None = (
        None  # short and contiguous: unrolled, and shuffled together to store
    )
    jammed: Axis | None = None  # `JAM` of its points at once share their weights and windows


def own_cost(item: Term | Call) -> int:
    """The rough cost of `item` without its operands, in vector instructions."""
    if isinstance(item, Apply):
        return FUNCTIONS[item.function].cost
    return 0 if isinstance(item, Broadcast | Literal) else 1


def vectorization_of(nest: Nest, cut: Collection[Axis] = ()) -> Vectorization:
    """Only parts of the `cut` axes are run, so those cannot be unrolled."""
    stored = _stored_axis(nest)
    terms = walk(nest.stores)
    written = {store.buffer for store in nest.stores}
    reads_results = any(isinstance(term, Load) and term.buffer in written for term in terms)
    if stored is None or nest.ordered or reads_results:
        return Vectorization(stored)
    others = (x for x in _alternatives(nest, terms, stored) if x.interleaved not in cut)
    choices = [Vectorization(stored), *others]
    best = min(choices, key=lambda choice: _cost(terms, choice)) if choices[1:] else choices[0]
    return best._replace(jammed=_jammed_axis(nest, terms, stored)) if best is choices[0] else best


def suits_vectors(axis: Axis, roots: Sequence[Term]) -> bool:
    """Whether to vectorize `axis`: not if that turns a reduction's dense loads into gathers."""
    for term in walk(roots):
        if isinstance(term, Reduce) and axis in term.axes:
            for load in walk([term]):
                if (
                    isinstance(load, Load)
                    and term.axis in load.axes
                    and is_contiguous(load.offset, term.axis)
                    and not is_contiguous(load.offset, axis)
                    and estimate(term.axis.extent) >= 8
                    and stride_along(load.offset, axis) not in range(2, 4)
                ):
                    return False
    return True


def is_transposed(term: Term, axis: Axis, across: Axis) -> bool:
    """Whether `term` accesses rows along `across` that lie far apart along `axis`."""
    if not isinstance(term, Load | Store) or isinstance(term, Address):
        return False
    return (
        stride_along(term.offset, across) == 1
        and stride_along(term.offset, axis) is not None
        and not (is_contiguous(term.offset, axis) or loaded_positions(term.sizes))
        and axes_of(term.when).isdisjoint([axis, across])
        and not (isinstance(term, Store) and term.when)
    )


def _stored_axis(nest: Nest) -> Axis | None:
    for axis in reversed(nest.axes):
        strides = [stride_along(store.offset, axis) for store in nest.stores]
        if axis not in nest.ordered and 1 in strides:
            return axis if None not in strides and suits_vectors(axis, nest.stores) else None
    return None


def _alternatives(nest: Nest, terms: Sequence[Term], stored: Axis) -> Iterator[Vectorization]:
    reductions = [term for term in terms if isinstance(term, Reduce)]
    loads = [term for term in terms if isinstance(term, Load)]
    if any(store.when or stride_along(store.offset, stored) != 1 for store in nest.stores):
        return
    for other in nest.axes:
        if other is stored or not all(other in term.axes for term in reductions):
            continue
        of_rows = [term for term in reductions if stored not in term.axes]
        if (
            stored.extent in range(2, _LONGEST_INTERLEAVED + 1)
            and all(stride_along(store.offset, other) == stored.extent for store in nest.stores)
            and all(term.axis.extent in range(_LONGEST_INTERLEAVED + 1) for term in of_rows)
            and sum(map(own_cost, terms)) * estimate(stored.extent) <= _MOST_UNROLLED_COST
        ):
            yield Vectorization(other, interleaved=stored)
        if not of_rows and any(
            stride_along(x.offset, other) == 1 and not is_contiguous(x.offset, stored)
            for x in loads
        ):
            for axis, across in ((stored, other), (other, stored)):
                tiles = sum(is_transposed(term, axis, across) for term in terms)
                is_short = isinstance(across.extent, int) and across.extent < _LANES
                if 0 < tiles <= _MOST_TRANSPOSED and not is_short:
                    yield Vectorization(axis, across)


def _cost(terms: Sequence[Term], choice: Vectorization) -> float:
    """Estimates the instructions for a vector's worth of results."""
    axis, across = choice.axis, choice.across
    assert axis
    reduced = {term.axis for term in terms if isinstance(term, Reduce)}

    def cost(term: Term) -> int:
        if not isinstance(term, Load | Store) or is_contiguous(term.offset, axis):
            return own_cost(term)
        if across and reduced.isdisjoint(term.axes) and is_transposed(term, axis, across):
            return _TRANSPOSING_COST
        stride = stride_along(term.offset, axis)
        is_shuffled = isinstance(term, Load) or choice.interleaved
        if is_shuffled and isinstance(stride, int) and -1 <= stride <= LONGEST_STRIDE:
            return max(stride, 2)
        return _GATHERING_COST

    def share(term: Term) -> float:
        times = math.prod(estimate(a.extent) for a in reduced & term.axes)
        short = choice.interleaved
        return times / estimate(short.extent) if short and short not in term.axes else times

    total = sum(cost(term) * share(term) for term in terms if axis in term.axes)
    # A row's own reduction, as in a softmax, ends by folding the lanes of a vector.
    total += _FOLDING_COST * sum(isinstance(x, Reduce) and axis not in x.axes for x in terms)
    extent = axis.extent if isinstance(axis.extent, int) else _LANES
    return total * -(-extent // _LANES) * _LANES / extent


def _jammed_axis(nest: Nest, terms: Sequence[Term], axis: Axis) -> Axis | None:
    """Returns the axis next to the vectors, if its small windows can share weights or tests."""
    if len(nest.axes) < 2 or nest.axes[-1] is not axis:
        return None
    other, reductions = nest.axes[-2], [term for term in terms if isinstance(term, Reduce)]
    reduced = {term.axis for term in reductions}
    taps = [term for term in terms if isinstance(term, Load) and reduced & term.axes]
    fits = (
        other.extent not in range(JAM)
        and all({axis, other} <= term.axes for term in reductions)
        and all(a.extent in range(_LONGEST_WINDOW + 1) for a in reduced)
        and all(is_plain(size) for load in taps for size in load.sizes)
        and any(other not in load.axes or other in axes_of(load.when) for load in taps)
        and sum(map(own_cost, terms)) * JAM <= _MOST_UNROLLED_COST
    )
    return other if fits else None
