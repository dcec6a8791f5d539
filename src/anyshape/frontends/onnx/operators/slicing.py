"""Operators that cut, join and pad."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Facts, Size, eq, le, lt, maximum, minimum
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.primitives import GraphBuilder

# Exporters write "to the end" as a huge bound. No axis reaches the first; hardly any the second.
_UNREACHABLE = 2**62
_HUGE = 10**9


@converter("Slice")
def slice_(n: NodeContext) -> Value:
    b, x = n.b, n[0]
    starts: Sequence[Size] = n.integers("starts") if n.opset < 10 else n.sizes(n[1])
    ends: Sequence[Size] = n.integers("ends") if n.opset < 10 else n.sizes(n[2], len(starts))
    given_axes, given_steps = n.optional(3), n.optional(4)
    axes = n.integers("axes", range(len(starts)))
    axes = n.known_ints(given_axes, "the axes") if given_axes else axes
    steps = n.sizes(given_steps, len(starts)) if given_steps else [1] * len(starts)
    alike = len(starts) == len(ends) == len(axes) == len(steps)
    n.expect(alike, "starts, ends, axes and steps must have one length")
    n.expect(len(b.axes(axes, x.rank)) == len(axes), f"the axes {axes} repeat")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        n.facts.require(dims.ne(step, 0), "a step cannot be 0")
        length = b.shape_of(x)[axis]
        if (forward := n.facts.prove(lt(0, step))) is None:
            up, down = (_span(n.facts, length, start, end, step, way) for way in (True, False))
            first, count = (dims.if_nonnegative(step, *pair) for pair in zip(up, down, strict=True))
        else:
            first, count = _span(n.facts, length, start, end, step, forward)
        x = b.slice(x, axis, first, count, 1 if count == 1 else step)
    return x


def _span(
    facts: Facts, length: Size, start: Size, end: Size, step: Size, forward: bool
) -> tuple[Size, Size]:
    """The first position and the number of elements.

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


@converter("Split")
def split(n: NodeContext) -> Sequence[Value]:
    x, count = n[0], n.output_count
    axis = n.b.axis(n.integer("axis", 0), x.rank)
    given = n.optional(1)
    lengths: Sequence[Size] = n.sizes(given, n.output_count) if given else n.integers("split", [])
    if not lengths and n.opset < 18:
        lengths = [dims.floordiv(x.shape[axis], count)] * count
    elif not lengths:
        most = dims.ceildiv(x.shape[axis], count)
        lengths = [*[most] * (count - 1), x.shape[axis] - most * (count - 1)]
    n.expect(len(lengths) == count, f"there are {len(lengths)} parts for {count} outputs")
    return split_into(n.b, x, axis, lengths)


@converter("Concat")
def concat(n: NodeContext) -> Value:
    # PyTorch lets an empty vector join tensors of any rank, and exports that as it is.
    tensors = [x for x in n.operands if x.shape != (0,)] or n.operands
    return n.b.concat(tensors, n.integer("axis", 1) if n.opset < 4 else n.integer("axis"))


@converter("Pad", since=2)
def pad(n: NodeContext) -> Value:
    b, facts, x = n.b, n.facts, n[0]
    mode = n.choice("mode", "constant", "reflect", "edge", "wrap")
    given, given_axes = n.optional(2), n.optional(3)
    fill = b.reshape(given, ()) if given else b.scalar(n.real("value", 0.0), x.dtype)
    axes = n.known_ints(given_axes, "the axes") if given_axes else range(x.rank)
    pads: Sequence[Size] = n.integers("pads") if n.opset < 11 else n.sizes(n[1], 2 * len(axes))
    n.expect(len(pads) == 2 * len(axes), f"there are {len(pads)} pads for {len(axes)} axes")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        axis = b.axis(axis, x.rank)
        low, high = (facts.simplify(maximum(amount, 0)) for amount in (before, after))
        length, kept = x.shape[axis] + before + after, x.shape[axis] + before + after - low - high
        excess = "negative pads cannot remove more than there is"
        facts.require(le(0, length if mode == "constant" else kept), excess)
        if mode == "constant":
            x = b.slice(b.pad(x, axis, low, high, fill), axis, low - before, length)
            continue
        x = b.slice(x, axis, low - before, kept)
        if low != 0 or high != 0:
            facts.require(le(minimum(low + high, 1), kept), f"an empty axis has no {mode} padding")
            x = b.gather(x, _sources(b, mode, kept, low, high), axis)
    return x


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


@converter("Trilu")
def triangle(n: NodeContext) -> Value:
    b, x = n.b, n[0]
    rows, columns = x.shape[-2:]
    diagonal = b.sub(b.iota(columns, 1, 2), b.iota(rows, 0, 2))
    offset = b.reshape(given, ()) if (given := n.optional(1)) else 0
    order = (offset, diagonal) if n.flag("upper", True) else (diagonal, offset)
    return b.where(b.apply("le", *order), x, 0)
