"""Converters for Slice, Split, Concat, Pad and Trilu."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Size, lt
from anyshape.frontends.layers.slicing import keep_triangle, pad_axis, slice_span, split_into
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value


@converter(
    "Slice",
    limits="with a negative step, an end of INT_MAX gives nothing, as specified; "
    "onnxruntime goes on to the first element",
)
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
            up, down = (slice_span(n.facts, length, start, end, step, way) for way in (True, False))
            first, count = (dims.if_nonnegative(step, *pair) for pair in zip(up, down, strict=True))
        else:
            first, count = slice_span(n.facts, length, start, end, step, forward)
        x = b.slice(x, axis, first, count, 1 if count == 1 else step)
    return x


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
    b, x = n.b, n[0]
    mode = n.choice("mode", "constant", "reflect", "edge", "wrap")
    given, given_axes = n.optional(2), n.optional(3)
    fill = b.reshape(given, ()) if given else b.scalar(n.real("value", 0.0), x.dtype)
    axes = n.known_ints(given_axes, "the axes") if given_axes else range(x.rank)
    pads: Sequence[Size] = n.integers("pads") if n.opset < 11 else n.sizes(n[1], 2 * len(axes))
    n.expect(len(pads) == 2 * len(axes), f"there are {len(pads)} pads for {len(axes)} axes")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = pad_axis(b, x, axis, before, after, mode, fill)
    return x


@converter("Trilu")
def triangle(n: NodeContext) -> Value:
    b, x = n.b, n[0]
    offset = b.reshape(given, ()) if (given := n.optional(1)) else 0
    return keep_triangle(b, x, offset, n.flag("upper", True))
