"""Computes 3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3), with a quarter of the products.

Each 6x6 tile of the input and each filter is transformed; 36 matrix products sum over the
channels; and each 6x6 tile of their results transforms into 4x4 outputs. The rounding error is a
few times that of the direct sum, relative to the largest numbers in the tile. An infinity or NaN
spoils its whole tile.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32
from anyshape.passes.rewrite import Rule, remade, rewrite
from anyshape.primitives import GraphBuilder, build_if
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.tile_transform import TileTransform
from anyshape.primitives.views import Reshape, Transpose, View, Window

# For the interpolation points 0, 1, -1, 2, -2 and infinity.
_INPUT = TileTransform((
    (4, 0, -5, 0, 1, 0), (0, -4, -4, 1, 1, 0), (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0), (0, 2, -1, -2, 1, 0), (0, 4, 0, -5, 0, 1),
))  # fmt: skip
_FILTER = TileTransform((
    (1 / 4, 0, 0), (-1 / 6, -1 / 6, -1 / 6), (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6), (1 / 24, -1 / 12, 1 / 6), (0, 0, 1),
))  # fmt: skip
_OUTPUT = TileTransform((
    (1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1),
))  # fmt: skip

_FEWEST_CHANNELS = 32  # with fewer, the transforms cost more than the products that they save
# The transformed filters are four times as large. These limits are on channels times outputs.
_ALWAYS_WORTH_READING = 128 * 128
_WORTH_KEEPING = 256 * 256
_FEWEST_TILES = 6  # that make larger filters worth reading


def use_winograd(graph: Graph) -> Graph:
    def rule_for(region: Graph) -> Rule | None:
        return _rule if any(isinstance(node.op, Window) for node in region.nodes) else None

    return rewrite(graph, rule_for)


def _rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
    if not isinstance(node.op, MatMul) or (image := _image_behind(operands[0])) is None:
        return None
    patches, filters = operands
    batch, height, width, channels = image.shape
    outputs = filters.shape[-1]
    if not (
        filters.is_static and filters.dtype == FLOAT32 and filters.shape == (9 * channels, outputs)
    ):
        return None
    assert isinstance(channels, int) and isinstance(outputs, int)
    if min(channels, outputs) < _FEWEST_CHANNELS or channels * outputs > _WORTH_KEEPING:
        return None
    if channels * outputs <= _ALWAYS_WORTH_READING:
        return _convolve(b, image, filters)
    tiles = batch * dims.ceildiv(height - 2, 4) * dims.ceildiv(width - 2, 4)
    # The views are made again in each region, so only what they show is captured, uncopied.
    (result,) = build_if(
        b,
        dims.le(_FEWEST_TILES, tiles).truth,
        lambda inner: [_convolve(inner, remade(inner, image, View), filters)],
        lambda inner: [inner.emit(MatMul(), remade(inner, patches, View), filters)],
    )
    return result


def _image_behind(patches: Value) -> Value | None:
    """The padded, channels-last image whose 3x3 windows are the rows of `patches`."""
    if not isinstance(patches.op, Reshape) or patches.rank != 2:
        return None
    x = patches.operands[0]
    if x.op != Transpose((0, 1, 2, 4, 5, 3)):
        return None
    for axis in (2, 1):
        x = x.operands[0]
        if x.op != Window(axis, x.shape[axis], 3, 1, 1):
            return None
    return x.operands[0]


def _convolve(b: GraphBuilder, image: Value, filters: Value) -> Value:
    (batch, *padded, channels), outputs = image.shape, filters.shape[1]
    height, width = (size - 2 for size in padded)
    down, across = dims.ceildiv(height, 4), dims.ceildiv(width, 4)
    for axis, size, count in ((1, height, down), (2, width, across)):
        image = b.pad(image, axis, 0, b.facts.simplify(4 * count - size))
    tiles = b.emit(Window(2, across, 6, 4, 1), b.emit(Window(1, down, 6, 4, 1), image))
    left = b.emit(_INPUT, b.transpose(tiles, (4, 5, 0, 1, 2, 3)))
    right = b.emit(_FILTER, b.reshape(filters, (3, 3, channels, outputs)))
    left, right = (
        b.reshape(left, (36, batch * down * across, channels)),
        b.reshape(right, (36, channels, outputs)),
    )
    products = b.reshape(b.emit(MatMul(), left, right), (6, 6, batch, down, across, outputs))
    whole = b.transpose(b.emit(_OUTPUT, products), (2, 3, 0, 4, 1, 5))
    whole = b.reshape(whole, (batch, 4 * down, 4 * across, outputs))
    cropped = b.slice(b.slice(whole, 1, 0, height), 2, 0, width)
    return b.reshape(cropped, (batch * height * width, outputs))
