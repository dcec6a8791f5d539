"""Convolutions, as matrix products over windows of a channels-last tensor."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Size, eq, le, product
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.frontends.onnx.windows import (
    Sliding,
    auto_pad,
    channels_first,
    channels_last,
    patches,
    per_axis,
    read_windows,
    spatial_shape,
    split_padding,
)
from anyshape.graph import Value
from anyshape.graph.dtypes import widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import replaced


@converter("Conv")
def conv(n: NodeContext) -> Value:
    return channels_first(n.b, add_bias(n, convolve(n, n[0], n[1]), n.optional(2)))


def convolve(n: NodeContext, x: Value, weights: Value) -> Value:
    """ONNX's Conv without its bias. The result is channels-last."""
    windows = read_windows(n, spatial_shape(n, x), kernel_of(n, x, weights))
    return apply_filters(n, patches(n.b, channels_last(n.b, x), windows), weights)


def apply_filters(n: NodeContext, windows: Value, weights: Value) -> Value:
    """`[rows..., kernel..., c]` and `[m, c / groups, kernel...]` to `[rows..., m]`."""
    b, groups = n.b, _groups(n, weights)
    outputs, inputs, *kernel = weights.shape
    n.facts.require(
        eq(windows.shape[-1], inputs * groups), "the input and the weights must agree on channels"
    )
    grouped = b.reshape(weights, (groups, dims.floordiv(outputs, groups), inputs, *kernel))
    result = _contract(b, windows, b.transpose(grouped, (0, *range(3, grouped.rank), 2, 1)))
    return b.reshape(result, (*result.shape[:-2], outputs))


def _contract(b: GraphBuilder, windows: Value, filters: Value) -> Value:
    """`[rows..., kernel..., g*c]` and `[g, kernel..., c, m]` to `[rows..., g, m]`."""
    groups, *kernel, inputs, outputs = filters.shape
    rows, taps = windows.shape[: -1 - len(kernel)], product(kernel)
    if groups == 1:
        matrix = b.reshape(windows, (product(rows), taps * inputs))
        result = b.matmul(matrix, b.reshape(filters, (taps * inputs, outputs)))
        return b.reshape(result, (*rows, 1, outputs))
    if inputs == 1:  # depthwise: nothing to multiply matrices by, so vectorise over the groups
        wide = widened(windows.dtype)
        factors = b.moveaxis(b.reshape(filters, (groups, *kernel, outputs)), 0, -1)
        if outputs == 1:
            factors = b.squeeze(factors, [-2])
        else:
            windows = b.unsqueeze(windows, [-2])
        terms = b.mul(b.cast(windows, wide), b.cast(factors, wide))
        sums = b.reduce("sum", terms, range(len(rows), len(rows) + len(kernel)), keepdims=False)
        if outputs == 1:
            return b.unsqueeze(b.cast(sums, windows.dtype), [-1])
        return b.moveaxis(b.cast(sums, windows.dtype), -1, -2)
    split = b.moveaxis(b.reshape(windows, (*rows, *kernel, groups, inputs)), -2, 0)
    matrices = b.reshape(split, (groups, product(rows), taps * inputs))
    result = b.matmul(matrices, b.reshape(filters, (groups, taps * inputs, outputs)))
    return b.moveaxis(b.reshape(result, (groups, *rows, outputs)), 0, -2)


def kernel_of(n: NodeContext, x: Value, weights: Value) -> Sequence[Size]:
    n.expect(weights.rank == x.rank, f"the weights must have rank {x.rank}, not {weights.rank}")
    n.expect(weights.dtype == x.dtype, f"the weights must be {x.dtype}, not {weights.dtype}")
    declared = n.integers("kernel_shape", [])
    n.expect(len(declared) in (0, x.rank - 2), f"kernel_shape must have {x.rank - 2} sizes")
    for size, actual in zip(declared, weights.shape[2:], strict=False):
        n.facts.require(eq(actual, size), "the weights must have the size in kernel_shape")
    return n.b.shape_of(weights)[2:]


def _groups(n: NodeContext, weights: Value) -> int:
    groups = n.integer("group", 1)
    n.expect(groups > 0, f"group must be positive, not {groups}")
    n.facts.require(eq(dims.mod(weights.shape[0], groups), 0), "the groups must be of one size")
    return groups


def add_bias(n: NodeContext, y: Value, bias: Value | None) -> Value:
    """`y` is channels-last."""
    if bias is None:
        return y
    n.facts.require(eq(bias.count, y.shape[-1]), "there must be one bias for each channel")
    return n.b.add(y, n.b.reshape(bias, y.shape[-1:]))


@converter("ConvTranspose")
def conv_transpose(n: NodeContext) -> Value:
    """An ordinary convolution that computes each phase of the stride as more channels.

    With stride `s`, `y[q*s + p]` is the sum of `x[q - j] * w[j*s + p]` over `j`. So no zeros are
    put between the inputs, and nothing is scattered.
    """
    b, x, weights = n.b, n[0], n[1]
    lengths, kernel = spatial_shape(n, x), kernel_of(n, x, weights)
    groups, rank = _groups(n, weights), len(kernel)
    strides, dilations = per_axis(n, "strides", rank, 1), per_axis(n, "dilations", rank, 1)
    channels, outputs = weights.shape[:2]
    n.facts.require(eq(x.shape[1], channels), "the input and the weights must agree on channels")
    inputs = dims.floordiv(channels, groups)

    filters = b.reshape(weights, (groups, inputs, outputs, *kernel))
    for axis in reversed(range(rank)):
        filters = _split_phases(b, filters, 3 + axis, strides[axis], dilations[axis])
    tap_axes, phase_axes = range(3, filters.rank, 2), range(4, filters.rank, 2)
    taps = [filters.shape[axis] for axis in tap_axes]
    filters = b.transpose(filters, (0, *tap_axes, 1, *phase_axes, 2))
    filters = b.reshape(filters, (groups, *taps, inputs, product(strides) * outputs))
    windows = [
        Sliding(length, size, before=size - 1, after=size - 1)
        for length, size in zip(lengths, taps, strict=True)
    ]
    phases = _contract(b, patches(b, channels_last(b, x), windows), filters)

    batch, *counts = phases.shape[:-2]
    phases = b.reshape(phases, (batch, *counts, groups, *strides, outputs))
    interleaved = [place for axis in range(1, rank + 1) for place in (axis, rank + 1 + axis)]
    phases = b.transpose(phases, (0, *interleaved, rank + 1, -1))
    full = [count * stride for count, stride in zip(counts, strides, strict=True)]
    y = b.reshape(phases, (batch, *full, groups * outputs))
    for axis, (start, count) in enumerate(_crops(n, lengths, kernel, strides, dilations), 1):
        y = _crop(b, y, axis, start, count)
    return channels_first(b, add_bias(n, y, n.optional(2)))


def _split_phases(b: GraphBuilder, filters: Value, axis: int, stride: int, dilation: int) -> Value:
    """A kernel axis as two: the taps in reverse, and the phases."""
    shape, size = filters.shape, filters.shape[axis]
    span = (size - 1) * dilation + 1
    spread = b.pad(b.unsqueeze(filters, [axis + 1]), axis + 1, 0, dilation - 1)
    dilated = b.slice(b.reshape(spread, replaced(shape, axis, size * dilation)), axis, 0, span)
    taps = dims.ceildiv(span, stride)
    whole = b.pad(dilated, axis, 0, taps * stride - span)
    return b.flip(b.reshape(whole, replaced(shape, axis, taps, stride)), axis)


def _crops(
    n: NodeContext,
    lengths: Sequence[Size],
    kernel: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> list[tuple[Size, Size]]:
    """Where the output starts in the full result, and its size, on each axis."""
    rank, mode = len(lengths), auto_pad(n)
    extras = per_axis(n, "output_padding", rank, 0)
    pads = per_axis(n, "pads", 2 * rank, 0) if mode == "NOTSET" else [0] * 2 * rank
    wanted = n.integers("output_shape", [])
    n.expect(len(wanted) in (0, rank, rank + 2), f"output_shape must have {rank} sizes")
    crops: list[tuple[Size, Size]] = []
    for axis, length in enumerate(lengths):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        full = (length - 1) * strides[axis] + span + extras[axis]
        if wanted or mode.startswith("SAME"):
            count = wanted[axis - rank] if wanted else length * strides[axis]
            crops.append((split_padding(dims.maximum(full - count, 0), mode)[0], count))
        else:
            crops.append((pads[axis], full - pads[axis] - pads[rank + axis]))
    return crops


def _crop(b: GraphBuilder, x: Value, axis: int, start: Size, count: Size) -> Value:
    """A slice that reads zeros past the end."""
    b.facts.require(le(0, count), "the padding cannot exceed the output")
    missing = b.facts.simplify(dims.maximum(start + count - x.shape[axis], 0))
    return b.slice(b.pad(x, axis, 0, missing), axis, start, count)


@converter("Col2Im")
def col2im(n: NodeContext) -> Value:
    b, columns = n.b, n[0]
    n.expect(columns.rank == 3, f"the input must have rank 3, not {columns.rank}")
    lengths, block = n.sizes(n[1]), n.sizes(n[2])
    windows = read_windows(n, lengths, block)
    counts = [window.count for window in windows]
    for window in windows:
        n.facts.require(le(0, window.length), "a size cannot be negative")
        n.facts.require(le(window.span, window.padded), "a block must fit in the padded image")
    n.facts.require(eq(columns.shape[2], product(counts)), "there must be one column per block")
    outer = columns.shape[0], dims.floordiv(columns.shape[1], product(block))
    updates = b.reshape(columns, (*outer, *block, *counts))
    indices = [b.iota(size, axis, updates.rank) for axis, size in enumerate(outer)]
    for axis, window in enumerate(windows, 2):
        within = b.mul(b.iota(window.size, axis, updates.rank), window.dilation)
        corner = b.mul(b.iota(window.count, axis + len(windows), updates.rank), window.stride)
        indices.append(b.add(corner, within))
    blank = b.full((*outer, *(window.padded for window in windows)), 0, columns.dtype)
    image = b.scatter(blank, indices, updates, "add")
    for axis, window in enumerate(windows, 2):
        image = b.slice(image, axis, window.before, window.length)
    return image
