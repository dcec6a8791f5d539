"""Converters for Resize and Upsample: on each axis in turn, a gather and a weighted sum.

Sizes and coordinates are computed in float32, so that they round as in other runtimes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape import dims
from anyshape.dims import Size, le
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.resampling import interpolate, resizing_order, whole_size
from anyshape.frontends.layers.slicing import repeat_elements
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT32, INT64, is_integer
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import replaced
from anyshape.primitives.views import Concat

_TRANSFORMATIONS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip


@dataclass(frozen=True)
class _Axis:
    length: Size
    count: Size
    scale: Formula
    factor: int | None  # the scale, if it is known to be whole


@dataclass(frozen=True)
class _Method:
    mode: str
    transformation: str = "asymmetric"
    rounding: str = "before opset 11"


@converter("Upsample", since=7)
@converter("Resize", since=10)
def upsample(n: NodeContext) -> Value:
    scales = n.b.constant(n.reals("scales"), FLOAT32) if n.opset < 9 else n[1]
    mode = n.choice("mode", "nearest", "linear", "bilinear").removeprefix("bi")
    return _resize(n, _Method(mode), _by_scales(n, range(n[0].rank), scales))


@converter(
    "Resize",
    since=11,
    limits="as in onnx's reference, interpolated integers are rounded, and a scale counts even if "
    "no size changes; onnxruntime truncates, and copies",
)
def resize(n: NodeContext) -> Value:
    method = _Method(
        n.choice("mode", "nearest", "linear", "cubic"),
        n.choice("coordinate_transformation_mode", *_TRANSFORMATIONS),
        n.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    )
    axes = [n.b.axis(axis, n[0].rank) for axis in n.integers("axes", range(n[0].rank))]
    n.expect(len(set(axes)) == len(axes), f"the axes {axes} repeat")
    scales, sizes = (x if x is not None and x.count != 0 else None for x in map(n.optional, (2, 3)))
    n.expect((scales is None) != (sizes is None), "exactly one of scales and sizes must be given")
    plan = (
        _by_scales(n, axes, n[2])
        if sizes is None
        else _by_sizes(n, axes, n.sizes(sizes, len(axes)))
    )
    return _resize(n, method, plan)


def _elements(b: GraphBuilder, x: Value, count: int) -> list[Formula]:
    """Splits a vector into float32 scalars. Constant parts of a concatenation stay constant."""
    b.facts.require(dims.eq(x.count, count), f"there must be {count} scales or bounds")
    lengths = [part.count for part in x.operands if isinstance(part.count, int)]
    if x.op == Concat(0) and len(lengths) == len(x.operands):
        return [e for part in zip(x.operands, lengths, strict=True) for e in _elements(b, *part)]
    vector = Formula(b, x).reshape(count).to(FLOAT32)
    return [vector.slice(0, index).reshape() for index in range(count)]


def _real(b: GraphBuilder, size: Size) -> Formula:
    return Formula(b, b.scalar(size, FLOAT32))


def _by_scales(n: NodeContext, axes: Sequence[int], scales: Value) -> dict[int, _Axis]:
    b, plan = n.b, {}
    for axis, scale in zip(axes, _elements(b, scales, len(axes)), strict=True):
        length, known = n[0].shape[axis], scale.value.constant
        n.facts.require(le(1, b.item((scale > 0).value)), "a scale must be positive")
        n.expect(known is None or bool(np.isfinite(known)), "a scale must be finite")
        factor = int(known) if known is not None and float(known).is_integer() else None
        count = length * factor if factor else whole_size(b, scale * length)
        plan[axis] = _Axis(length, count, scale, factor)
    return plan


def _by_sizes(n: NodeContext, axes: Sequence[int], sizes: Sequence[Size]) -> dict[int, _Axis]:
    b, plan = n.b, {}
    n.expect(len(sizes) == len(axes), f"there must be {len(axes)} sizes, not {len(sizes)}")
    for axis, count in zip(axes, sizes, strict=True):
        n.facts.require(le(0, count), "a size cannot be negative")
        length = b.shape_of(n[0])[axis]
        ratio = 1 if n.facts.same(count, length) else dims.exact_quotient(count, length)
        factor = ratio if isinstance(ratio, int) and ratio > 0 else None
        scale = _real(b, factor) if factor else _real(b, count) / length
        plan[axis] = _Axis(length, count, scale, factor)
    policy = n.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return plan
    scale = plan[axes[0]].scale
    for other in plan.values():
        scale = scale.apply("min" if policy == "not_larger" else "max", other.scale)
    return {
        axis: _Axis(old.length, whole_size(b, scale * old.length + 0.5), scale, None)
        for axis, old in plan.items()
    }


def _resize(n: NodeContext, method: _Method, plan: dict[int, _Axis]) -> Value:
    b, x = n.b, n[0]
    crops = method.transformation == "tf_crop_and_resize"
    bounds = _elements(b, n[1], 2 * len(plan)) if crops else []
    regions = {axis: bounds[place :: len(plan)] for place, axis in enumerate(plan)}
    plan = {axis: how for axis, how in plan.items() if crops or how.factor != 1}
    order = resizing_order(x, plan)
    y = b.transpose(x, order)
    for axis, how in plan.items():
        place = order.index(axis)
        if how.factor and _only_repeats(method):
            y = repeat_elements(b, y, place, how.factor)
            continue
        source = _source(b, method.transformation, how, regions[axis])
        if method.mode == "nearest":
            index = _nearest(source, method.rounding, how.scale).to(INT64).clip(0, how.length - 1)
            y = b.gather(y, index.stored().value, place)
        else:
            cubic = n.real("cubic_coeff_a", -0.75) if method.mode == "cubic" else None
            sharpness = how.scale.min(1) if n.flag("antialias") else None
            y = interpolate(y, place, source, cubic, sharpness, n.flag("exclude_outside"))
        if crops:
            outside = (source < 0) | (source > how.length - 1)
            outside = outside.reshape(*replaced([1] * x.rank, place, how.count))
            y = outside.choose(n.real("extrapolation_value", 0.0), y).value
    if is_integer(x.dtype) and y.dtype != x.dtype:
        limits = np.iinfo(x.dtype)
        y = Formula(b, y).apply("round").clip(float(limits.min), float(limits.max)).value
    return b.transpose(b.cast(y, x.dtype), [order.index(axis) for axis in range(x.rank)])


def _only_repeats(method: _Method) -> bool:
    """Whether a whole scale makes that many copies of each element."""
    if method.mode != "nearest":
        return False
    if method.transformation in ("asymmetric", "tf_half_pixel_for_nn"):
        return method.rounding in ("floor", "before opset 11")
    return "half_pixel" in method.transformation and method.rounding.startswith("round")


def _source(b: GraphBuilder, transformation: str, axis: _Axis, region: list[Formula]) -> Formula:
    """The coordinate in the input of each element of the output."""
    target = Formula(b, b.iota(axis.count)).to(FLOAT32)
    last, steps = _real(b, axis.length - 1), _real(b, axis.count - 1)
    centres = (target + 0.5) / axis.scale
    match transformation:
        case "asymmetric":
            return target / axis.scale
        case "tf_half_pixel_for_nn":
            return centres
        case "pytorch_half_pixel":
            return (steps > 0).choose(centres - 0.5, 0)
        case "half_pixel_symmetric":
            length = _real(b, axis.length)
            return length / 2 * (1 - _real(b, axis.count) / (axis.scale * length)) + centres - 0.5
        case "align_corners":
            return target * last / steps.max(1)
        case "tf_crop_and_resize":
            start, end = region
            spread = start * last + target * (end - start) * last / steps
            return (steps > 0).choose(spread, 0.5 * (start + end) * last)
    return centres - 0.5


def _nearest(source: Formula, rounding: str, scale: Formula) -> Formula:
    match rounding:
        case "round_prefer_floor":
            return (source - 0.5).apply("ceil")
        case "round_prefer_ceil":
            return (source + 0.5).apply("floor")
        case "floor" | "ceil":
            return source.apply(rounding)
    return (scale < 1).choose(source.apply("ceil"), source.apply("floor"))
