"""Convolutions, as matmuls over windows of a channels-last tensor (implicit im2col).

16-bit floats give float32 sums, which the caller rounds once it has added the bias.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from anyshape import dims
from anyshape.dims import Size, eq, le, product
from anyshape.frontends.layers.windows import Sliding, channels_last, patches
from anyshape.graph import Value
from anyshape.graph.dtypes import widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import expect, replaced
from anyshape.primitives.reductions import OverlapAdd
from anyshape.primitives.views import Copy

_NARROW_GROUP = 4
_FEWEST_GROUPS = 8


def apply_filters(b: GraphBuilder, windows: Value, weights: Value, groups: int) -> Value:
    """Convolves `[rows..., kernel..., c]` by `[m, c / groups, kernel...]` into `[rows..., m]`."""
    _check_groups(b, weights, groups)
    outputs, inputs, *kernel = weights.shape
    b.facts.require(
        eq(windows.shape[-1], inputs * groups), "the input and the weights must agree on channels"
    )
    grouped = b.reshape(weights, (groups, dims.floordiv(outputs, groups), inputs, *kernel))
    result = _contract(b, windows, b.transpose(grouped, (0, *range(3, grouped.rank), 2, 1)))
    return b.reshape(result, (*result.shape[:-2], outputs))


def _contract(b: GraphBuilder, windows: Value, filters: Value) -> Value:
    """Contracts `[rows..., kernel..., g*c]` with `[g, kernel..., c, m]` into `[rows..., g, m]`."""
    groups, *kernel, inputs, outputs = filters.shape
    rows, taps = windows.shape[: -1 - len(kernel)], product(kernel)
    wide, kernel_axes = widened(windows.dtype), range(len(rows), len(rows) + len(kernel))
    if groups == outputs == 1:  # a single filter fills no panel, so vectorise over its channels
        terms = b.mul(b.cast(windows, wide), b.cast(b.reshape(filters, (*kernel, inputs)), wide))
        channels = b.reduce("sum", terms, kernel_axes, keepdims=False)
        return b.unsqueeze(b.reduce("sum", channels, [-1]), [-1])
    if groups == 1:
        matrix = b.reshape(windows, (product(rows), taps * inputs))
        result = b.matmul(matrix, b.reshape(filters, (taps * inputs, outputs)), widens=True)
        return b.reshape(result, (*rows, 1, outputs))
    if inputs == 1:  # depthwise: there is no matmul to do, so vectorise over the groups
        factors = b.moveaxis(b.reshape(filters, (groups, *kernel, outputs)), 0, -1)
        if outputs == 1:
            factors = b.squeeze(factors, [-2])
        else:
            windows = b.unsqueeze(windows, [-2])
        terms = b.mul(b.cast(windows, wide), b.cast(factors, wide))
        sums = b.reduce("sum", terms, kernel_axes, keepdims=False)
        return b.unsqueeze(sums, [-1]) if outputs == 1 else b.moveaxis(sums, -1, -2)
    if (
        outputs in range(_NARROW_GROUP + 1)
        and inputs in range(_NARROW_GROUP + 1)
        and groups not in range(_FEWEST_GROUPS)
    ):
        # Likewise where each group's matmul would leave most lanes empty.
        split = b.moveaxis(b.reshape(windows, (*rows, *kernel, groups, 1, inputs)), -1, -3)
        factors = b.moveaxis(b.emit(Copy(), b.cast(b.moveaxis(filters, 0, -1), wide)), -1, -2)
        terms = b.mul(b.cast(split, wide), factors)
        return b.reduce("sum", terms, [*kernel_axes, -3], keepdims=False)
    split = b.moveaxis(b.reshape(windows, (*rows, *kernel, groups, inputs)), -2, 0)
    matrices = b.reshape(split, (groups, product(rows), taps * inputs))
    result = b.matmul(matrices, b.reshape(filters, (groups, taps * inputs, outputs)), widens=True)
    return b.moveaxis(b.reshape(result, (groups, *rows, outputs)), 0, -2)


def filter_gradient(b: GraphBuilder, windows: Value, gradient: Value, groups: int) -> Value:
    """Sums `[rows..., kernel..., c]` times `[rows..., m]` into `[m, c / groups, kernel...]`."""
    (*rows, outputs), wide = gradient.shape, widened(gradient.dtype)
    *kernel, channels = windows.shape[len(rows) :]
    inputs, each = dims.floordiv(channels, groups), dims.floordiv(outputs, groups)
    if inputs == 1 and groups > 1:  # depthwise: vectorise over the groups
        factors = b.moveaxis(b.reshape(gradient, (*rows, *[1] * len(kernel), groups, each)), -1, -2)
        terms = b.mul(b.cast(b.unsqueeze(windows, [-2]), wide), b.cast(factors, wide))
        sums = b.reduce("sum", terms, range(len(rows)), keepdims=False)
        return b.reshape(b.transpose(sums, (-1, -2, *range(len(kernel)))), (outputs, 1, *kernel))
    split = b.moveaxis(b.reshape(windows, (*rows, *kernel, groups, inputs)), -2, 0)
    left = b.transpose(b.reshape(gradient, (product(rows), groups, each)), (1, 2, 0))
    right = b.reshape(split, (groups, product(rows), product(kernel) * inputs))
    sums = b.reshape(b.matmul(left, right, widens=True), (outputs, *kernel, inputs))
    return b.moveaxis(sums, -1, 1)


def _check_groups(b: GraphBuilder, weights: Value, groups: int) -> None:
    expect(groups > 0, b.facts, f"group must be positive, not {groups}")
    b.facts.require(eq(dims.mod(weights.shape[0], groups), 0), "the groups must be of one size")


def add_bias(b: GraphBuilder, y: Value, bias: Value | None) -> Value:
    """`y` is channels-last."""
    if bias is None:
        return y
    b.facts.require(eq(bias.count, y.shape[-1]), "there must be one bias for each channel")
    return b.add(y, b.reshape(b.cast(bias, y.dtype), y.shape[-1:]))


def convolve_transposed(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    groups: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    crops: Sequence[tuple[Size, Size]],
) -> Value:
    """A transposed convolution, as ordinary ones with more channels for each stride phase.

    With stride `s`, `y[q*s + p]` is the sum of `x[q - j] * w[j*s + p]` over `j`. So no zeros are
    put between the inputs, and nothing is scattered. The result is channels-last; each of `crops`
    is where it starts in the full result, and its size.
    """
    _check_groups(b, weights, groups)
    lengths, kernel, rank = x.shape[2:], b.shape_of(weights)[2:], x.rank - 2
    channels, outputs = weights.shape[:2]
    b.facts.require(eq(x.shape[1], channels), "the input and the weights must agree on channels")
    inputs = dims.floordiv(channels, groups)

    filters = b.reshape(weights, (groups, inputs, outputs, *kernel))
    for axis in reversed(range(rank)):
        filters = _split_phases(b, filters, 3 + axis, strides[axis], dilations[axis])
    image, batch, reach = channels_last(b, x), x.shape[0], filters.shape[3::2]
    counts = [length + taps - 1 for length, taps in zip(lengths, reach, strict=True)]

    def convolve(runs: Sequence[_Phases]) -> Value:
        """Gives `[batch, counts..., phases..., groups, outputs]`. `runs` are of the first axes."""
        if (axis := len(runs)) < rank:
            choices = _phase_runs(kernel[axis], strides[axis], dilations[axis])
            return b.concat([convolve([*runs, run]) for run in choices], rank + 1 + axis)
        widths = [run.width for run in runs]
        shape = batch, *counts, *widths, groups, outputs
        if any(run.taps == 0 for run in runs):
            return b.full(shape, 0, widened(x.dtype))
        own, windows = filters, []
        for axis, (run, length, taps) in enumerate(zip(runs, lengths, reach, strict=True)):
            own = b.slice(own, 4 + 2 * axis, run.first, run.width)
            own = b.flip(
                b.slice(own, 3 + 2 * axis, run.first_tap, run.taps, run.step), 3 + 2 * axis
            )
            before, after = run.first_tap + (run.taps - 1) * run.step, taps - 1 - run.first_tap
            windows.append(Sliding(length, run.taps, dilation=run.step, before=before, after=after))
        own = b.transpose(own, (0, *range(3, own.rank, 2), 1, *range(4, own.rank, 2), 2))
        own = b.reshape(own, (*own.shape[: rank + 2], product(own.shape[rank + 2 :])))
        sums = _contract(b, patches(b, image, windows), own)
        if groups > 1 and max(widths) > 1:
            sums = b.moveaxis(b.reshape(sums, (*sums.shape[:-1], *widths, outputs)), rank + 1, -2)
        return b.reshape(sums, shape)

    phases = convolve([])
    interleaved = [place for axis in range(1, rank + 1) for place in (axis, rank + axis)]
    phases = b.transpose(phases, (0, *interleaved, -2, -1))
    full = [count * stride for count, stride in zip(counts, strides, strict=True)]
    y = b.reshape(phases, (batch, *full, groups * outputs))
    for axis, (start, count) in enumerate(crops, 1):
        y = _crop(b, y, axis, start, count)
    return y


class _Phases(NamedTuple):
    """Neighbouring phases along one axis that have the same taps, which are `step` apart."""

    first: int
    width: int
    first_tap: int
    taps: Size
    step: int


def _phase_runs(size: Size, stride: int, dilation: int) -> list[_Phases]:
    """Leaves out the taps that are gaps: their zeros would turn an infinite pixel into NaN."""
    if not isinstance(size, int):
        return [_Phases(0, stride, 0, dims.ceildiv((size - 1) * dilation + 1, stride), 1)]
    places = range(0, size * dilation, dilation)
    taps = [[at // stride for at in places if at % stride == phase] for phase in range(stride)]
    runs, first = [], 0
    for own, alike in itertools.groupby(taps):
        count, step = len(list(alike)), dilation // math.gcd(dilation, stride)
        runs.append(_Phases(first, count, min(own, default=0), len(own), step))
        first += count
    return runs


def _split_phases(b: GraphBuilder, filters: Value, axis: int, stride: int, dilation: int) -> Value:
    """Splits a kernel axis into two: the taps, and the phases. Zeros fill the gaps."""
    shape, size = filters.shape, filters.shape[axis]
    span = (size - 1) * dilation + 1
    spread = b.pad(b.unsqueeze(filters, [axis + 1]), axis + 1, 0, dilation - 1)
    dilated = b.slice(b.reshape(spread, replaced(shape, axis, size * dilation)), axis, 0, span)
    taps = dims.ceildiv(span, stride)
    whole = b.pad(dilated, axis, 0, taps * stride - span)
    return b.reshape(whole, replaced(shape, axis, taps, stride))


def _crop(b: GraphBuilder, x: Value, axis: int, start: Size, count: Size) -> Value:
    """A slice that reads zeros past the end."""
    b.facts.require(le(0, count), "the padding cannot exceed the output")
    missing = b.facts.simplify(dims.maximum(start + count - x.shape[axis], 0))
    return b.slice(b.pad(x, axis, 0, missing), axis, start, count)


def add_columns(b: GraphBuilder, columns: Value, windows: Sequence[Sliding]) -> Value:
    """col2im: sums the blocks `[n, c * block, positions]` into an image.

    The elements of a block that are a stride apart land in one phase of the image.
    """
    block = [window.size for window in windows]
    counts = [window.count for window in windows]
    for window in windows:
        b.facts.require(le(0, window.length), "a size cannot be negative")
        b.facts.require(le(window.span, window.padded), "a block must fit in the padded image")
    b.facts.require(eq(columns.shape[2], product(counts)), "there must be one column per block")
    outer = columns.shape[0], dims.floordiv(columns.shape[1], product(block))
    rank = len(windows)
    y = b.cast(b.reshape(columns, (*outer, *block, *counts)), widened(columns.dtype))
    for axis, window in reversed(list(enumerate(windows, 2))):
        y = _split_phases(b, y, axis, window.stride, window.dilation)
        y = b.emit(OverlapAdd(axis, axis + rank + 1), y)
    pairs = [place for axis in range(2, 2 + rank) for place in (axis + rank, axis)]
    y = b.transpose(y, (0, 1, *pairs))
    y = b.reshape(y, (*outer, *map(product, zip(y.shape[2::2], y.shape[3::2], strict=True))))
    for axis, window in enumerate(windows, 2):
        y = _crop(b, y, axis, window.before, window.length)
    return b.cast(y, columns.dtype)
