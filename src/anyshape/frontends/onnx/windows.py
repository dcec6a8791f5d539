"""Sliding windows over the spatial axes, as convolution and pooling define them.

Both compute channels-last, where every window element is a contiguous run of channels. The
transposes around them cancel between neighbouring layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anyshape import dims
from anyshape.dims import Size
from anyshape.frontends.onnx.context import NodeContext
from anyshape.graph import Value
from anyshape.primitives import GraphBuilder
from anyshape.primitives.views import Window


@dataclass(frozen=True)
class Sliding:
    """How a window moves along one axis of `length` elements."""

    length: Size
    size: Size
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0
    covers: bool = False  # the padding is whatever gives one window for each stride

    @property
    def span(self) -> Size:
        return (self.size - 1) * self.dilation + 1

    @property
    def padded(self) -> Size:
        return self.before + self.length + self.after

    @property
    def count(self) -> Size:
        if self.covers:
            return dims.ceildiv(self.length, self.stride)
        return dims.floordiv(self.padded - self.span, self.stride) + 1


def channels_last(b: GraphBuilder, x: Value) -> Value:
    return b.moveaxis(x, 1, -1)


def channels_first(b: GraphBuilder, x: Value) -> Value:
    return b.moveaxis(x, -1, 1)


def spatial_shape(n: NodeContext, x: Value) -> Sequence[Size]:
    n.expect(x.rank >= 3, f"the input needs batch, channel and spatial axes, not rank {x.rank}")
    return x.shape[2:]


def per_axis(n: NodeContext, name: str, count: int, least: int) -> list[int]:
    """An attribute of `count` integers, whose least value is also its default."""
    numbers = n.integers(name, []) or [least] * count
    valid = len(numbers) == count and min(numbers) >= least
    n.expect(valid, f"{name} must be {count} integers of at least {least}, not {numbers}")
    return numbers


def auto_pad(n: NodeContext) -> str:
    return n.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "") or "NOTSET"


def split_padding(total: Size, mode: str) -> tuple[Size, Size]:
    """Before and after. Only SAME_UPPER puts the odd element at the end."""
    half = dims.floordiv(total, 2)
    return (half, total - half) if mode == "SAME_UPPER" else (total - half, half)


def read_windows(n: NodeContext, lengths: Sequence[Size], kernel: Sequence[Size]) -> list[Sliding]:
    """From the attributes `strides`, `dilations`, `pads` and `auto_pad`."""
    rank, mode = len(lengths), auto_pad(n)
    n.expect(len(kernel) == rank, f"the kernel must have {rank} axes, not {len(kernel)}")
    strides, dilations = per_axis(n, "strides", rank, 1), per_axis(n, "dilations", rank, 1)
    pads = per_axis(n, "pads", 2 * rank, 0) if mode == "NOTSET" else [0] * 2 * rank
    windows = []
    for axis, geometry in enumerate(zip(lengths, kernel, strides, dilations, strict=True)):
        window = Sliding(*geometry, pads[axis], pads[rank + axis])
        n.facts.require(dims.le(1, window.size), "a kernel cannot be empty")
        if mode.startswith("SAME"):
            last = dims.mod(window.length - 1, window.stride)
            total = n.facts.simplify(dims.maximum(window.span - 1 - last, 0))
            window = Sliding(*geometry, *split_padding(total, mode), covers=True)
        windows.append(window)
    return windows


def slide(b: GraphBuilder, x: Value, axis: int, window: Sliding) -> Value:
    """On a padded `x`: `axis` counts the windows, and a new last axis runs through each."""
    if not window.covers:
        return b.window(x, axis, window.size, window.stride, window.dilation)
    return b.emit(Window(axis, window.count, window.size, window.stride, window.dilation), x)


def patches(b: GraphBuilder, x: Value, windows: Sequence[Sliding], fill: float = 0) -> Value:
    """`[n, spatial..., c]` as `[n, positions..., kernel..., c]`."""
    for axis, window in enumerate(windows, 1):
        x = b.pad(x, axis, window.before, window.after, fill)
    for axis, window in enumerate(windows, 1):
        x = slide(b, x, axis, window)
    return b.moveaxis(x, 1 + len(windows), -1)


def kernel_axes(windows: Sequence[Sliding]) -> range:
    """Where `patches` puts the kernel."""
    return range(1 + len(windows), 1 + 2 * len(windows))
