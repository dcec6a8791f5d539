"""Winograd convolution for 3x3 filters of stride 1, which needs fewer multiplications.

In F(4x4, 3x3), each 6x6 tile of the input and each filter is transformed; 36 matmuls sum
over the channels; and each 6x6 tile of their results transforms into 4x4 outputs. The rounding
error is a few times that of the direct sum, relative to the largest numbers in the tile. So a
call whose image has an outlier, an infinity or a NaN takes the direct sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from anyshape import dims
from anyshape.dims import Shape, Size
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32
from anyshape.passes.dynamic_range import has_narrow_range
from anyshape.passes.rewrite import Rule, remade, rewrite
from anyshape.passes.winograd_1d import convolve_line
from anyshape.primitives import GraphBuilder, build_if
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.tile_transform import TileTransform
from anyshape.primitives.views import Reshape, Transpose, View, Window


class _Scheme(NamedTuple):
    inputs: TileTransform
    filters: TileTransform
    outputs: TileTransform

    @property
    def step(self) -> int:
        """The side of a tile of outputs."""
        return len(self.outputs.matrix)


# For the points 0, 1, -1, 2, -2 and infinity: 1/4 of the multiplications, 4 times the filters.
_FOUR = _Scheme(
    TileTransform((
        (4, 0, -5, 0, 1, 0), (0, -4, -4, 1, 1, 0), (0, 4, -4, -1, 1, 0),
        (0, -2, -1, 2, 1, 0), (0, 2, -1, -2, 1, 0), (0, 4, 0, -5, 0, 1),
    )),
    TileTransform((
        (1 / 4, 0, 0), (-1 / 6, -1 / 6, -1 / 6), (-1 / 6, 1 / 6, -1 / 6),
        (1 / 24, 1 / 12, 1 / 6), (1 / 24, -1 / 12, 1 / 6), (0, 0, 1),
    )),
    TileTransform((
        (1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1),
    )),
)  # fmt: skip
# For 0, 1, -1 and infinity: 4/9 of the multiplications, 16/9 times the filters.
_TWO = _Scheme(
    TileTransform(((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))),
    TileTransform(((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1))),
    TileTransform(((1, 1, 1, 0), (0, 1, -1, -1))),
)

_TILES_TO_IMAGE = Transpose((2, 3, 0, 4, 1, 5))

_FEWEST_CHANNELS = 32  # with fewer, the transforms cost more than they save
# These limits are on channels times outputs.
_ALWAYS_WORTH_READING = 128 * 128
_WORTH_KEEPING = {_FOUR: 256 * 256, _TWO: 512 * 512}
_CACHE_LINE = 16  # in float32
_FEWEST_TILES = 6  # below this, larger transformed filters are not worth reading
_FEWEST_LIVE_TILES = {_FOUR: 12, _TWO: 48}  # or worth computing in every call


def use_winograd(graph: Graph) -> Graph:
    def rule_for(region: Graph) -> Rule | None:
        return _rule if any(isinstance(node.op, Window) for node in region.nodes) else None

    return rewrite(graph, rule_for)


def _rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
    if not isinstance(node.op, MatMul):
        return None
    if (image := image_behind(operands[0])) is None:
        return convolve_line(b, *operands)
    patches, filters = operands
    batch, height, width, channels = image.shape
    outputs = filters.shape[-1]
    if not (
        filters.is_weight and filters.dtype == FLOAT32 and filters.shape == (9 * channels, outputs)
    ):
        return None
    if image.is_static:  # init does it once, and has no branches
        return None
    assert isinstance(channels, int) and isinstance(outputs, int)
    scheme = next((s for s, most in _WORTH_KEEPING.items() if channels * outputs <= most), None)
    if scheme is None or min(channels, outputs) < _FEWEST_CHANNELS:
        return None
    tiles = batch * dims.ceildiv(height - 2, scheme.step) * dims.ceildiv(width - 2, scheme.step)
    fewest = _FEWEST_TILES if filters.is_static else _FEWEST_LIVE_TILES[scheme]
    is_small = filters.is_static and channels * outputs <= _ALWAYS_WORTH_READING
    is_worth = 1 if is_small else dims.le(fewest, tiles).truth
    # Live filters are measured in every call, so not where the answer is of no use.
    measured = b.reshape(filters, (9, channels, outputs))
    measured = measured if filters.is_static else b.slice(measured, 2, 0, outputs * is_worth)
    # Each region rebuilds the views, so it captures their source and nothing is copied.
    (result,) = build_if(
        b,
        is_worth * has_narrow_range(b, image, measured),
        lambda inner: [_convolve(inner, scheme, remade(inner, image, View), filters)],
        lambda inner: [
            _directly(inner, scheme, remade(inner, patches, View), filters, image.shape)
        ],
        informs=False,
    )
    step, (_, _, _, down, across, _) = scheme.step, result.shape
    whole = b.reshape(
        b.transpose(result, _TILES_TO_IMAGE.order), (batch, step * down, step * across, outputs)
    )
    cropped = b.slice(b.slice(whole, 1, 0, height - 2), 2, 0, width - 2)
    return b.reshape(cropped, node.results[0].shape)


def _directly(
    b: GraphBuilder, scheme: _Scheme, patches: Value, filters: Value, padded: Shape
) -> Value:
    """The direct sums in tiles, as `_convolve` leaves them: so only this rare way has a copy."""
    (batch, height, width, _), step, outputs = padded, scheme.step, filters.shape[1]
    sums = b.reshape(b.emit(MatMul(), patches, filters), (batch, height - 2, width - 2, outputs))
    down, across = (dims.ceildiv(size, step) for size in sums.shape[1:3])
    whole = _padded_to_tiles(b, sums, step, height - 2, width - 2)
    tiles = b.reshape(whole, (batch, down, step, across, step, outputs))
    return b.transpose(tiles, _TILES_TO_IMAGE.inverse)


def _padded_to_tiles(b: GraphBuilder, image: Value, step: int, height: Size, width: Size) -> Value:
    for axis, size in ((1, height), (2, width)):
        image = b.pad(image, axis, 0, b.facts.simplify(step * dims.ceildiv(size, step) - size))
    return image


def image_behind(patches: Value) -> Value | None:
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


def _transformed(b: GraphBuilder, scheme: _Scheme, filters: Value) -> Value:
    if filters.is_static:
        return b.emit(scheme.filters, filters)
    # Live filters are transformed in every call, and so in the order in which they are stored.
    *_, channels, outputs = filters.shape
    flat = b.emit(replace(scheme.filters, spare=_CACHE_LINE), b.moveaxis(filters, 3, 2))
    used = b.slice(flat, 2, 0, outputs * channels)
    return b.moveaxis(b.reshape(used, (*flat.shape[:2], outputs, channels)), 3, 2)


def _convolve(b: GraphBuilder, scheme: _Scheme, image: Value, filters: Value) -> Value:
    (batch, *padded, channels), outputs = image.shape, filters.shape[1]
    step, side = scheme.step, scheme.step + 2
    height, width = (size - 2 for size in padded)
    down, across = dims.ceildiv(height, step), dims.ceildiv(width, step)
    image = _padded_to_tiles(b, image, step, height, width)
    for axis, count in ((1, down), (2, across)):
        image = b.emit(Window(axis, count, side, step, 1), image)
    left = b.emit(scheme.inputs, b.transpose(image, (4, 5, 0, 1, 2, 3)))
    right = _transformed(b, scheme, b.reshape(filters, (3, 3, channels, outputs)))
    products = b.emit(
        MatMul(),
        b.reshape(left, (side * side, batch * down * across, channels)),
        b.reshape(right, (side * side, channels, outputs)),
    )
    return b.emit(scheme.outputs, b.reshape(products, (side, side, batch, down, across, outputs)))
