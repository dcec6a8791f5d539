"""Converters for Conv, ConvTranspose and Col2Im."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Size, eq
from anyshape.frontends.layers.convolution import (
    add_bias,
    add_columns,
    apply_filters,
    convolve_transposed,
)
from anyshape.frontends.layers.windows import channels_first, channels_last, patches
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.frontends.onnx.windows import (
    auto_pad,
    per_axis,
    read_windows,
    spatial_shape,
    split_padding,
)
from anyshape.graph import Value


@converter(
    "Conv",
    limits="SAME never crops the input, as specified; onnxruntime may start further in "
    "if the stride exceeds the kernel by 3 or more",
)
def conv(n: NodeContext) -> Value:
    return with_bias(n, convolve(n, n[0], n[1]), n.optional(2))


def with_bias(n: NodeContext, sums: Value, bias: Value | None) -> Value:
    """The node's result, from the channels-last `sums` of a convolution."""
    return n.rounded(channels_first(n.b, add_bias(n.b, sums, bias)), n[0].dtype)


def convolve(n: NodeContext, x: Value, weights: Value) -> Value:
    """ONNX's Conv without its bias. The result is channels-last."""
    windows = read_windows(n, spatial_shape(n, x), kernel_of(n, x, weights))
    return apply_filters(
        n.b, patches(n.b, channels_last(n.b, x), windows), weights, n.integer("group", 1)
    )


def kernel_of(n: NodeContext, x: Value, weights: Value) -> Sequence[Size]:
    n.expect(weights.rank == x.rank, f"the weights must have rank {x.rank}, not {weights.rank}")
    n.expect(weights.dtype == x.dtype, f"the weights must be {x.dtype}, not {weights.dtype}")
    declared = n.integers("kernel_shape", [])
    n.expect(len(declared) in (0, x.rank - 2), f"kernel_shape must have {x.rank - 2} sizes")
    for size, actual in zip(declared, weights.shape[2:], strict=False):
        n.facts.require(eq(actual, size), "the weights must have the size in kernel_shape")
    return n.b.shape_of(weights)[2:]


@converter(
    "ConvTranspose",
    limits="SAME gives the input's size times the stride, as specified; if the stride exceeds the "
    "kernel, onnxruntime leaves out the last elements, which hold only the bias",
)
def conv_transpose(n: NodeContext) -> Value:
    b, x, weights = n.b, n[0], n[1]
    lengths, kernel = spatial_shape(n, x), kernel_of(n, x, weights)
    strides, dilations = (per_axis(n, name, len(kernel), 1) for name in ("strides", "dilations"))
    crops = _crops(n, lengths, kernel, strides, dilations)
    y = convolve_transposed(b, x, weights, n.integer("group", 1), strides, dilations, crops)
    return with_bias(n, y, n.optional(2))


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


@converter("Col2Im", limits="dilations in 3-D are as specified; onnxruntime misplaces the blocks")
def col2im(n: NodeContext) -> Value:
    b, columns = n.b, n[0]
    n.expect(columns.rank == 3, f"the input must have rank 3, not {columns.rank}")
    lengths, block = n.sizes(n[1]), n.sizes(n[2])
    windows = read_windows(n, lengths, block)
    return add_columns(b, columns, windows)
