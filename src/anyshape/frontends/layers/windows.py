"""Sliding windows over the spatial axes, as convolution and pooling define them.

Both compute channels-last, where every window element is a contiguous run of channels. The
transposes around them cancel between neighbouring layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anyshape import dims
from anyshape.dims import Size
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
    # The number of windows, which may be 0; by default, all that fit and at least one.
    given_count: Size | None = None

    @property
    def span(self) -> Size:
        return (self.size - 1) * self.dilation + 1

    @property
    def padded(self) -> Size:
        return self.before + self.length + self.after

    @property
    def count(self) -> Size:
        if self.given_count is not None:
            return self.given_count
        return dims.floordiv(self.padded - self.span, self.stride) + 1


def channels_last(b: GraphBuilder, x: Value) -> Value:
    return b.moveaxis(x, 1, -1)


def channels_first(b: GraphBuilder, x: Value) -> Value:
    return b.moveaxis(x, -1, 1)


def slide(b: GraphBuilder, x: Value, axis: int, window: Sliding) -> Value:
    """Slides over a padded `x`: `axis` counts the windows, and a new last axis spans each."""
    if window.given_count is None:
        return b.window(x, axis, window.size, window.stride, window.dilation)
    return b.emit(Window(axis, window.count, window.size, window.stride, window.dilation), x)


def patches(b: GraphBuilder, x: Value, windows: Sequence[Sliding], fill: float = 0) -> Value:
    """Views `[n, spatial..., c]` as `[n, positions..., kernel..., c]`."""
    for axis, window in enumerate(windows, 1):
        x = b.pad(x, axis, window.before, window.after, fill)
    for axis, window in enumerate(windows, 1):
        x = slide(b, x, axis, window)
    return b.moveaxis(x, 1 + len(windows), -1)


def kernel_axes(windows: Sequence[Sliding]) -> range:
    """The axes on which `patches` puts the kernel."""
    return range(1 + len(windows), 1 + 2 * len(windows))
