"""Converters that sample an image at given coordinates: GridSample, DeformConv and RoiAlign."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Size, eq, le, product
from anyshape.frontends.layers.convolution import apply_filters
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.interpolation import Tap, linear_taps, total
from anyshape.frontends.layers.sampling import laid_out, pixels_of, sample_grid, weighted_corners
from anyshape.frontends.layers.windows import channels_first, channels_last
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.operators.convolution import kernel_of, with_bias
from anyshape.frontends.onnx.registry import converter
from anyshape.frontends.onnx.windows import read_windows, spatial_shape
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, INT64, widened
from anyshape.primitives import GraphBuilder, build_loop
from anyshape.primitives.base import require_same_shape
from anyshape.primitives.regions import Turn


@converter("GridSample")
def grid_sample(n: NodeContext) -> Value:
    b, x, grid = n.b, n[0], n[1]
    lengths = spatial_shape(n, x)
    n.expect(grid.rank == x.rank, f"the grid must have rank {x.rank}, not {grid.rank}")
    n.facts.require(eq(grid.shape[0], x.shape[0]), "there must be one grid for each image")
    n.facts.require(eq(grid.shape[-1], len(lengths)), "a point needs one coordinate per axis")
    names = ("bilinear", "nearest", "bicubic") if n.opset < 20 else ("linear", "nearest", "cubic")
    mode = n.choice("mode", *names).removeprefix("bi")
    padding = n.choice("padding_mode", "zeros", "border", "reflection")
    return sample_grid(b, x, grid, mode, padding, n.flag("align_corners"))


@converter("DeformConv")
def deform_conv(n: NodeContext) -> Value:
    b, x, weights, mask = n.b, n[0], n[1], n.optional(4)
    kernel = kernel_of(n, x, weights)
    windows = read_windows(n, spatial_shape(n, x), kernel)
    groups, rank, batch = n.integer("offset_group", 1), len(windows), x.shape[0]
    n.expect(groups > 0, f"offset_group must be positive, not {groups}")
    n.facts.require(eq(dims.mod(x.shape[1], groups), 0), "the groups must be of one size")
    counts, wide = [window.count for window in windows], widened(x.dtype)

    def per_tap(tensor: Value, depth: int) -> Formula:
        """Rearranges offsets or a mask as `[n, positions..., kernel..., groups, depth]`."""
        expected = (batch, groups * product(kernel) * depth, *counts)
        require_same_shape(n.facts, tensor.shape, expected, "the taps and their offsets or mask")
        split = b.reshape(channels_last(b, tensor), (batch, *counts, groups, *kernel, depth))
        return Formula(b, b.moveaxis(split, 1 + rank, -2)).to(wide)

    offsets, full, taps = per_tap(n[2], rank), 2 * rank + 3, []
    for axis, window in enumerate(windows):
        corner = Formula(b, b.iota(window.count, 1 + axis, full)) * window.stride - window.before
        regular = corner + b.mul(b.iota(window.size, 1 + rank + axis, full), window.dilation)
        taps.append(linear_taps(regular.to(wide) + offsets.slice(-1, axis)))
    channels = b.reshape(b.iota(x.shape[1]), (groups, dims.floordiv(x.shape[1], groups)))
    samples = total(weighted_corners(pixels_of(b, x), b.iota(batch, 0, full), taps, channels, True))
    samples = samples if mask is None else samples * per_tap(mask, 1)
    patches = samples.to(x.dtype).reshape(batch, *counts, *kernel, x.shape[1]).value
    return with_bias(n, apply_filters(b, patches, weights, n.integer("group", 1)), n.optional(3))


@converter("RoiAlign")
def roi_align(n: NodeContext) -> Value:
    b, x, rois, owners = n.b, n[0], n[1], n[2]
    n.expect((x.rank, owners.rank) == (4, 1), "the input must have rank 4 and the indices rank 1")
    count = owners.shape[0]
    require_same_shape(n.facts, rois.shape, (count, 4), "the regions and their batch indices")
    bins, ratio = (
        (n.integer("output_height", 1), n.integer("output_width", 1)),
        n.integer("sampling_ratio", 0),
    )
    n.expect(min(bins) > 0 and ratio >= 0, "the output size and sampling_ratio must be positive")
    modes = ("half_pixel", "output_half_pixel") if n.opset >= 16 else ("output_half_pixel",)
    centred = n.choice("coordinate_transformation_mode", *modes) == "half_pixel"
    averages = n.choice("mode", "avg", "max") == "avg"

    image = pixels_of(b, x).value
    corners = Formula(b, rois).to(image.dtype) * n.real("spatial_scale", 1.0) - 0.5 * centred
    corners = Formula(b, b.flip(corners.reshape(count, 2, 2).value, 2))  # y before x
    starts, extents = corners.slice(1, 0), corners.slice(1, 1) - corners.slice(1, 0)
    steps = (extents if centred else extents.max(1)) / b.constant(bins, image.dtype)
    regions = owners, starts.value, steps.value

    def one_region(r: GraphBuilder, index: Size, states: list[Value]) -> Turn:
        region = [r.slice(tensor, 0, index, 1) for tensor in regions]
        grid = r.items(Formula(r, region[2]).apply("ceil").max(0).to(INT64).value)
        for size in grid:
            r.facts.require(le(0, size), "a region must have a finite size")
        pooled = _pool_regions(r, image, region, bins, grid, averages)
        return r.scalar(True, BOOL), states, [r.squeeze(pooled, [0])]

    if ratio:
        y = _pool_regions(b, image, regions, bins, (ratio, ratio), averages)
        y = laid_out(Formula(b, y).to(x.dtype), x).value
    else:  # each region has its own number of samples
        (y,) = build_loop(b, count, [], one_region)
    return channels_first(b, b.cast(y, x.dtype))


def _pool_regions(
    b: GraphBuilder,
    image: Value,
    regions: Sequence[Value],
    bins: Sequence[int],
    grid: Sequence[Size],
    averages: bool,
) -> Value:
    """Reduces samples `[regions, bins..., grid..., c]` over the grid."""
    owners, starts, steps = (Formula(b, tensor) for tensor in regions)
    leading, taps = (owners.value.count, 1, 1, 1, 1, 1), []
    for axis, length in enumerate(image.shape[1:3]):
        start, step = (tensor.slice(2, axis).reshape(*leading) for tensor in (starts, steps))
        cell = Formula(b, b.iota(bins[axis], 1 + axis, len(leading))).to(image.dtype)
        sample = Formula(b, b.iota(grid[axis], 3 + axis, len(leading))).to(image.dtype)
        coordinate = start + cell * step + (sample + 0.5) * step / grid[axis]
        inside = (coordinate >= -1) & (coordinate <= length)
        around = linear_taps(coordinate.clip(0, length - 1))
        taps.append([Tap(place, inside.choose(weight, 0)) for place, weight in around])
    channels = b.iota(image.shape[3], -1, len(leading))
    terms = weighted_corners(
        Formula(b, image), owners.reshape(*leading).value, taps, channels, False
    )
    if averages:
        sums = total(terms).reduce("sum", 3, 4, keepdims=False)
        return (sums / dims.maximum(product(grid), 1)).value
    largest = functools.reduce(Formula.max, terms).reduce("max", 3, 4, keepdims=False)
    return b.where(b.sizes(le(1, product(grid)).truth, BOOL), largest.value, 0)
