"""Reads the window attributes of convolution and pooling: strides, dilations and padding."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Size
from anyshape.frontends.layers.windows import Sliding
from anyshape.frontends.onnx.context import NodeContext
from anyshape.graph import Value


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
    """Splits padding into before and after. Only SAME_UPPER puts the odd element at the end."""
    half = dims.floordiv(total, 2)
    return (half, total - half) if mode == "SAME_UPPER" else (total - half, half)


def read_windows(n: NodeContext, lengths: Sequence[Size], kernel: Sequence[Size]) -> list[Sliding]:
    """Builds the windows from the attributes `strides`, `dilations`, `pads` and `auto_pad`."""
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
            count = dims.ceildiv(window.length, window.stride)
            window = Sliding(*geometry, *split_padding(total, mode), count)
        windows.append(window)
    return windows
