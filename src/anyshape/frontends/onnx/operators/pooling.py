"""Pooling, as reductions over windows of a channels-last tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anyshape import dims
from anyshape.dims import Size, le, product
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import Results, converter
from anyshape.frontends.onnx.windows import (
    Sliding,
    channels_first,
    channels_last,
    kernel_axes,
    patches,
    read_windows,
    slide,
    spatial_shape,
)
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import INT64, widened
from anyshape.loops.functions import identity_of
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import require_same_shape


def _declared_windows(n: NodeContext) -> list[Sliding]:
    return read_windows(n, spatial_shape(n, n[0]), n.integers("kernel_shape"))


def _windows(n: NodeContext) -> list[Sliding]:
    """`ceil_mode` is more padding: enough to finish a last window that starts within the input."""

    def rounded_up(window: Sliding) -> Sliding:
        after = dims.minimum(window.after + window.stride - 1, window.span - 1)
        return window if window.covers else replace(window, after=dims.maximum(window.after, after))

    windows = _declared_windows(n)
    return list(map(rounded_up, windows)) if n.flag("ceil_mode") else windows


@converter("MaxPool")
def max_pool(n: NodeContext) -> Results:
    b, x, windows = n.b, n[0], _windows(n)
    axes = kernel_axes(windows)
    elements = patches(b, channels_last(b, x), windows, identity_of("max", x.dtype))
    largest = b.reduce("max", elements, axes)
    y = channels_first(b, b.squeeze(largest, axes))
    if not n.wants(1):
        return y
    nowhere = np.iinfo(INT64).max
    places = patches(b, channels_last(b, b.reshape(b.iota(x.count), x.shape)), windows, nowhere)
    wins = b.apply("or", b.apply("eq", elements, largest), b.apply("ne", elements, elements))
    first = b.reduce("min", b.where(wins, places, nowhere), axes, keepdims=False)
    indices = _column_major(b, first, x.shape[2:]) if n.flag("storage_order") else first
    return y, channels_first(b, indices)


def _column_major(b: GraphBuilder, flat: Value, lengths: Sequence[Size]) -> Value:
    """Row-major positions in `[n, c, lengths...]`, renumbered with `lengths` reversed."""
    result = b.div(flat, product(lengths))
    for length in reversed(lengths):
        result = b.add(b.mul(result, length), b.apply("mod", flat, length))
        flat = b.div(flat, length)
    return result


@converter(
    "AveragePool",
    limits="`count_include_pad` does not count what `ceil_mode` adds past the padding, "
    "as in onnxruntime; onnx's reference counts it.",
)
def average_pool(n: NodeContext) -> Value:
    b, x, windows = n.b, n[0], _windows(n)
    wide = widened(x.dtype)
    elements = patches(b, b.cast(channels_last(b, x), wide), windows)
    total = b.reduce("sum", elements, kernel_axes(windows), keepdims=False)
    divisor = b.scalar(1, wide)
    for axis, (declared, window) in enumerate(zip(_declared_windows(n), windows, strict=True), 1):
        start, length = (
            (0, declared.padded) if n.flag("count_include_pad") else (window.before, window.length)
        )
        counts = _counted(b, window, start, length, wide)
        divisor = b.mul(divisor, b.reshape(counts, (counts.count, *[1] * (x.rank - 1 - axis))))
    return channels_first(b, b.cast(b.div(total, divisor), x.dtype))


def _counted(b: GraphBuilder, window: Sliding, start: Size, length: Size, dtype: DType) -> Value:
    """How many elements of each window are among the `length` from `start` of the padded axis."""
    if length == window.padded:
        return b.scalar(window.size, dtype)
    marks = b.pad(b.full([length], 1, dtype), 0, start, window.padded - start - length)
    return b.reduce("sum", slide(b, marks, 0, window), [1])


@converter("LpPool", since=2)
def lp_pool(n: NodeContext) -> Value:
    b, windows = n.b, _windows(n)
    elements = patches(b, channels_last(b, n[0]), windows)
    axes = kernel_axes(windows)
    return channels_first(b, b.squeeze(_p_norm(n, elements, axes), axes))


def _p_norm(n: NodeContext, x: Value, axes: Sequence[int]) -> Value:
    b, p = n.b, n.integer("p", 2)
    n.expect(p > 0, f"p must be positive, not {p}")
    size = b.apply("abs", b.cast(x, widened(x.dtype)))
    if p == 1:
        norm = b.reduce("sum", size, axes)
    elif p == 2:
        norm = b.apply("sqrt", b.reduce("sum", b.mul(size, size), axes))
    else:
        norm = b.apply("pow", b.reduce("sum", b.apply("pow", size, p), axes), 1 / p)
    return b.cast(norm, x.dtype)


@converter("GlobalAveragePool")
def global_average_pool(n: NodeContext) -> Value:
    return n.b.mean(n[0], range(2, n[0].rank))


@converter("GlobalMaxPool")
def global_max_pool(n: NodeContext) -> Value:
    return n.b.reduce("max", n[0], range(2, n[0].rank))


@converter("GlobalLpPool", since=2)
def global_lp_pool(n: NodeContext) -> Value:
    return _p_norm(n, n[0], range(2, n[0].rank))


@converter("MaxUnpool")
def max_unpool(n: NodeContext) -> Value:
    b, x, indices = n.b, n[0], n[1]
    require_same_shape(n.facts, x.shape, indices.shape, "the values and their indices")
    lengths = [
        (w.length - 1) * w.stride + w.span - w.before - w.after for w in _declared_windows(n)
    ]
    wanted = n.optional(2)
    shape = [*x.shape[:2], *lengths] if wanted is None else n.sizes(wanted)
    n.expect(len(shape) == x.rank, f"output_shape must have {x.rank} sizes, not {len(shape)}")
    for size in shape:
        n.facts.require(le(0, size), "a size cannot be negative")
    flat = b.scatter(b.full([product(shape)], 0, x.dtype), [indices], x)
    return b.reshape(flat, shape)
