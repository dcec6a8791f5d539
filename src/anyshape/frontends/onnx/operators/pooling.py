"""Converters for pooling and unpooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anyshape import dims
from anyshape.dims import Facts, Size, le, product
from anyshape.frontends.layers.pooling import places_of_maxima, pool_maxima, pool_means, rounded_up
from anyshape.frontends.layers.windows import (
    Sliding,
    channels_first,
    channels_last,
    kernel_axes,
    patches,
)
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import Results, converter
from anyshape.frontends.onnx.windows import read_windows, spatial_shape
from anyshape.graph import Value
from anyshape.graph.dtypes import widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import require_same_shape

_LARGE_WINDOWS = (
    "a window that exceeds the padded input by less than a stride gives one element, as in "
    "onnxruntime and ONNX's shape inference, though ONNX's formula gives none; SAME never crops "
    "the input, where onnxruntime refuses a stride above the kernel or starts further in"
)


def _declared_windows(n: NodeContext) -> list[Sliding]:
    return read_windows(n, spatial_shape(n, n[0]), n.integers("kernel_shape"))


def _windows(n: NodeContext) -> list[Sliding]:
    windows = _declared_windows(n)
    if n.flag("ceil_mode"):
        return [_overhanging(n.facts, rounded_up(window), 0) for window in windows]
    return [_overhanging(n.facts, window, window.stride - 1) for window in windows]


def _overhanging(facts: Facts, window: Sliding, slack: int) -> Sliding:
    """A first window may exceed its padded axis by `slack`. For a stride more, there is none."""
    room = window.padded - window.span
    # The optimistic program assumes that the window fits, so its loads need no test for padding.
    if window.given_count is not None or facts.assume(le(0, room), "a pool's window fits"):
        return window
    facts.require(le(0, room + slack + window.stride), "a window is too large for its padded axis")
    whole, partial = (dims.floordiv(room + more, window.stride) + 1 for more in (0, slack))
    count = dims.maximum(whole, facts.simplify(dims.minimum(partial, 1)))
    after = window.after + dims.maximum(-room, 0)
    return replace(window, after=facts.simplify(after), given_count=facts.simplify(count))


@converter("MaxPool", limits=_LARGE_WINDOWS)
def max_pool(n: NodeContext) -> Results:
    b, x, windows = n.b, n[0], _windows(n)
    y = pool_maxima(b, x, windows)
    if not n.wants(1):
        return y
    first = places_of_maxima(b, x, windows, b.reshape(b.iota(x.count), x.shape))
    return y, _column_major(b, first, x.shape[2:]) if n.flag("storage_order") else first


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
    "as in onnxruntime and PyTorch; onnx's reference counts it; windows as in `MaxPool`",
)
def average_pool(n: NodeContext) -> Value:
    windows = _windows(n)
    # Only here does onnxruntime count the part of a window that overhangs the padding.
    counted = windows if n.opset < 19 and not n.flag("ceil_mode") else _declared_windows(n)
    return pool_means(n.b, n[0], windows, counted if n.flag("count_include_pad") else None)


@converter("LpPool", since=2, limits="windows as in `MaxPool`")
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
