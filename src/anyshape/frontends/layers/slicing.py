"""Slicing, splitting, padding and tiling, with symbolic sizes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Facts, Size, eq, le, lt, maximum, minimum, product
from anyshape.graph import Value
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import replaced

# Exporters write "to the end" as a huge bound. No axis reaches the first; hardly any the second.
_UNREACHABLE = 2**62
_HUGE = 10**9

AMBIGUOUS = "-1 is ambiguous beside a size of 0"


def slice_span(
    facts: Facts, length: Size, start: Size, end: Size, step: Size, forward: bool
) -> tuple[Size, Size]:
    """Returns the first position of a slice, and its number of elements.

    Each bound is clamped only on the side where the count is not 0 anyway, which keeps both plain.
    """
    first, stop = _position(facts, start, length), _position(facts, end, length)
    if forward:
        first = maximum(first, 0)
        distance, stride = minimum(stop, length) - first, step
    else:
        first = minimum(maximum(first, 0), length - 1)
        distance, stride = first - maximum(stop, -1), -step
    distance, stride = facts.simplify(maximum(distance, 0)), facts.simplify(maximum(stride, 1))
    count = dims.floordiv(distance - 1, stride) + 1
    return facts.simplify(first), facts.simplify(count)


def _position(facts: Facts, bound: Size, length: Size) -> Size:
    """`bound` counted from the start of the axis. It may still lie outside."""
    if isinstance(bound, int):
        beyond = abs(bound) >= _UNREACHABLE or (
            abs(bound) >= _HUGE and facts.assume(lt(length, _HUGE), "an axis is not huge")
        )
        if beyond:
            return length if bound > 0 else -1
        return bound if bound >= 0 else bound + length
    # Where the sign is open only for empty inputs, as in x[-n:], those get a program of their own.
    nonempty = dims.substitute(bound, {s: s.size + 1 for s in dims.symbols_of(bound)})
    signs = (
        (le(0, bound), le(0, nonempty), bound),
        (lt(bound, 0), lt(nonempty, 0), bound + length),
    )
    for always, usually, position in signs:
        if facts.proves(always) or (
            facts.proves(usually) and facts.assume(always, "a slice bound keeps its sign")
        ):
            return position
    return dims.if_nonnegative(bound, bound, bound + length)


def split_into(b: GraphBuilder, x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    for length in lengths:
        b.facts.require(le(0, length), "a part cannot have a negative size")
    b.facts.require(eq(dims.total(lengths), x.shape[axis]), "the parts must add up to the axis")
    starts = itertools.accumulate(lengths, initial=0)
    return [b.slice(x, axis, start, count) for start, count in zip(starts, lengths, strict=False)]


def pad_axis(
    b: GraphBuilder, x: Value, axis: int, before: Size, after: Size, mode: str, fill: Value
) -> Value:
    """`mode` is constant, reflect, edge or wrap. A negative amount removes elements."""
    facts = b.facts
    axis = b.axis(axis, x.rank)
    low, high = (facts.simplify(maximum(amount, 0)) for amount in (before, after))
    length, kept = x.shape[axis] + before + after, x.shape[axis] + before + after - low - high
    excess = "negative pads cannot remove more than there is"
    facts.require(le(0, length if mode == "constant" else kept), excess)
    if mode == "constant":
        return b.slice(b.pad(x, axis, low, high, fill), axis, low - before, length)
    x = b.slice(x, axis, low - before, kept)
    if low != 0 or high != 0:
        facts.require(le(minimum(low + high, 1), kept), f"an empty axis has no {mode} padding")
        # Along the rows a gather is slow, so borders that are plain views are joined on.
        is_plain = axis == x.rank - 1 and isinstance(low + high, int)
        needed = 1 if mode == "edge" else maximum(low, high) + (mode == "reflect")
        if is_plain and facts.assume(le(needed, kept), "a padded axis is longer than its padding"):
            first, last = _borders(b, x, mode, low, high)
            return b.concat([first, x, last], axis)
        x = b.gather(x, _sources(b, mode, kept, low, high), axis)
    return x


def _borders(b: GraphBuilder, x: Value, mode: str, low: Size, high: Size) -> tuple[Value, Value]:
    *others, length = x.shape
    if mode == "wrap":
        return b.slice(x, -1, length - low, low), b.slice(x, -1, 0, high)
    if mode == "reflect":
        return b.slice(x, -1, low, low, -1), b.slice(x, -1, length - 2, high, -1)
    first, last = (b.slice(x, -1, place, 1) for place in (0, length - 1))
    return b.broadcast_to(first, (*others, low)), b.broadcast_to(last, (*others, high))


def _sources(b: GraphBuilder, mode: str, length: Size, low: Size, high: Size) -> Value:
    """The position that each element of a padded axis repeats."""
    places = b.sub(b.iota(low + length + high), low)
    if mode == "edge":
        return b.apply("min", b.apply("max", places, 0), length - 1)
    if mode == "wrap":
        return b.apply("mod", places, maximum(length, 1))
    period = maximum(2 * length - 2, 1)
    phase = b.apply("mod", places, period)
    return b.apply("min", phase, b.sub(period, phase))


def keep_triangle(b: GraphBuilder, x: Value, offset: Value | Size, upper: bool) -> Value:
    rows, columns = x.shape[-2:]
    diagonal = b.sub(b.iota(columns, 1, 2), b.iota(rows, 0, 2))
    order = (offset, diagonal) if upper else (diagonal, offset)
    return b.where(b.apply("le", *order), x, 0)


def missing_size(facts: Facts, source: Sequence[Size], given: Sequence[Size]) -> Size:
    """Infers a reshape's -1. Equal factors cancel, so it is also known for an empty batch."""
    remaining, divisors = list(source), []
    for size in given:
        if size in remaining and size != 0:
            remaining.remove(size)
        else:
            divisors.append(size)
    count, divisor = product(remaining), product(divisors)
    if (quotient := dims.exact_quotient(count, divisor)) is not None:
        return quotient
    facts.require(le(1, divisor), AMBIGUOUS)
    return facts.simplify(dims.floordiv(count, divisor))


def repeat_elements(b: GraphBuilder, x: Value, axis: int, times: Size) -> Value:
    length = x.shape[axis]
    copies = b.broadcast_to(b.unsqueeze(x, [axis + 1]), replaced(x.shape, axis, length, times))
    return b.reshape(copies, replaced(x.shape, axis, length * times))


def tiled(b: GraphBuilder, x: Value, repeats: Sequence[Size]) -> Value:
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = b.broadcast_to(b.unsqueeze(x, range(0, 2 * x.rank, 2)), [s for p in pairs for s in p])
    return b.reshape(spread, [product(pair) for pair in pairs])
