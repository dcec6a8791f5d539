"""Lowerings of reductions, prefix scans, sorting and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anyshape import dims
from anyshape.dims import Size, le, product
from anyshape.frontends.aten.calls import Call, Number, Operand, lowers, promoted
from anyshape.frontends.layers import functions
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.indexing import insertion_points, position_of_extreme, take_along
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, INT64, is_float
from anyshape.primitives import GraphBuilder

Axes = Sequence[int] | int | None

_KINDS = {"amax": "max", "amin": "min", "any": "max", "all": "min"}


def _axes(c: Call, x: Value, given: Axes) -> Sequence[int]:
    """Returns the axes to reduce. None and the empty list mean all of them."""
    listed = [given] if isinstance(given, int) else given
    return c.b.axes(listed, x.rank) if listed and x.rank else range(x.rank)


def _kept(c: Call, y: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return y if keepdim else c.b.squeeze(y, axes)


def _require_elements(c: Call, x: Value, axes: Sequence[int]) -> None:
    for axis in axes:
        c.facts.require(le(1, x.shape[axis]), "an empty axis has no extreme")


@lowers("sum sum.dim_IntList prod prod.dim_int amax amin max min")
def reduce(c: Call, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    name, axes = c.op.partition(".")[0], _axes(c, x, dim)
    kind = _KINDS.get(name, name)
    if kind in ("max", "min"):
        _require_elements(c, x, axes)
    elif c.dtype == BOOL:
        kind = "max" if kind == "sum" else "min"
    return c.b.reduce(kind, c.rounded(x), axes, keepdim)


@lowers("any any.dim any.dims all all.dim all.dims")
def quantify(c: Call, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    axes = [] if dim == [] else _axes(c, x, dim)
    return c.b.reduce(_KINDS[c.op[:3]], c.b.cast(x, BOOL), axes, keepdim)


@lowers("mean mean.dim")
def mean(c: Call, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return c.b.mean(c.wide(x), _axes(c, x, dim), keepdim)


@lowers("var.correction var_mean.correction")
def variance(c: Call, x: Value, dim: Axes, correction: Number | None, keepdim: bool) -> Any:
    b, x, axes = c.b, c.wide(x), _axes(c, x, dim)
    centre = b.mean(x, axes)
    squares = b.reduce("sum", b.mul(b.sub(x, centre), b.sub(x, centre)), axes, keepdim)
    count = c.wide(product(x.shape[axis] for axis in axes))
    freedom = b.apply("max", b.sub(count, c.wide(1 if correction is None else correction)), 0)
    result = b.div(squares, freedom)
    return [result, _kept(c, centre, axes, keepdim)] if "mean" in c.op else result


@lowers("logsumexp")
def log_sum_exp(c: Call, x: Value, dim: Axes, keepdim: bool) -> Value:
    axes = _axes(c, x, dim)
    return _kept(c, functions.log_sum_exp(c.b, c.wide(x), axes), axes, keepdim)


def _norm(b: GraphBuilder, x: Value, order: float, axes: Sequence[int]) -> Value:
    size = b.apply("abs", x)
    if math.isinf(order):
        return b.apply("max", b.reduce("max" if order > 0 else "min", size, axes), 0)
    if order in (0, 1):
        return b.reduce("sum", size if order else b.cast(b.apply("ne", x, 0), x.dtype), axes)
    if order == 2:
        return b.apply("sqrt", b.reduce("sum", b.mul(x, x), axes))
    return b.apply("pow", b.reduce("sum", b.apply("pow", size, order), axes), 1 / order)


@lowers("linalg_vector_norm", only_if=lambda args, _: isinstance(args[1], int | float))
def vector_norm(c: Call, x: Value, order: Number, dim: Axes, keepdim: bool) -> Value:
    axes, power = _axes(c, x, dim), c.fixed(order, "an order")
    return _kept(c, _norm(c.b, c.wide(x), power, axes), axes, keepdim)


@lowers("_cdist_forward cdist")
def distances(c: Call, x: Value, y: Value, order: float, *_: Any) -> Value:
    gaps = c.b.sub(c.b.unsqueeze(c.wide(x), [-2]), c.b.unsqueeze(c.wide(y), [-3]))
    return c.b.squeeze(_norm(c.b, gaps, order, [-1]), [-1])


@lowers("_pdist_forward")
def pair_distances(c: Call, x: Value, order: float) -> Value:
    """Row `i` and a later row `j` go to a slot of their own; all other pairs to a spare one."""
    b, rows = c.b, x.shape[0]
    i, j = (Formula(b, b.iota(rows, axis, 2)) for axis in (0, 1))
    pairs = dims.floordiv(rows * (rows - 1), 2)
    slots = (i < j).choose(i * rows - i * (i + 1) / 2 + j - i - 1, pairs)
    square = distances(c, x, x, order)
    return b.slice(
        b.scatter(b.full([pairs + 1], 0, square.dtype), [slots.value], square), 0, 0, pairs
    )


@lowers("argmax argmin")
def place_of_extreme(c: Call, x: Value, dim: int | None, keepdim: bool) -> Value:
    b, axes = c.b, _axes(c, x, dim)
    _require_elements(c, x, axes)
    rows, axis = (b.reshape(x, (x.count,)), 0) if dim is None or not x.rank else (x, axes[0])
    places = position_of_extreme(b, "max" if "max" in c.op else "min", rows, axis)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return _kept(c, b.reshape(places, shape), axes, keepdim)


@lowers("max.dim min.dim")
def extreme_and_place(c: Call, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [reduce(c, x, dim, keepdim), place_of_extreme(c, x, dim, keepdim)]


@lowers("cumsum cumprod")
def running(c: Call, x: Value, dim: int) -> Value:
    return c.b.cumulative(c.op[3:], c.rounded(x), dim) if x.rank else x


@lowers("cummax cummin")
def running_extreme(c: Call, x: Value, dim: int) -> list[Value]:
    b, rows, axis = c.b, c.with_axis(x), c.axis(x, dim)
    best = b.cumulative(c.op[3:], rows, axis)
    leads = b.apply("or", b.apply("eq", rows, best), b.apply("ne", rows, rows))
    places = b.cumulative("max", b.where(leads, b.iota(rows.shape[axis], axis, rows.rank), 0), axis)
    return [b.reshape(best, x.shape), b.reshape(places, x.shape)]


@lowers("topk")
def top(c: Call, x: Value, count: Size | None, dim: int, largest: bool, *_: Any) -> list[Value]:
    if not x.rank:
        return [x, c.b.scalar(0, INT64)]
    places = c.b.argsort(x, dim, count, descending=largest)
    return [take_along(c.b, x, places, c.axis(x, dim)), places]


@lowers("sort sort.stable")
def sort(c: Call, x: Value, *options: Any) -> list[Value]:
    """The sort is always stable."""
    return top(c, x, None, *options[-2:])


@lowers("kthvalue")
def ranked(c: Call, x: Value, rank: Size, dim: int, keepdim: bool) -> list[Value]:
    b, axis = c.b, c.axis(x, dim)
    c.facts.require(le(1, rank), "an element's rank starts at 1")
    results = top(c, x, rank, dim, False)
    return [
        _kept(c, b.slice(y, axis, rank - 1, 1), [axis], keepdim) if x.rank else y for y in results
    ]


@lowers("median median.dim")
def median(c: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    """Gives the lower of two middle elements, or the first NaN."""
    b, axis = c.b, dim or 0
    rows = b.reshape(x, (x.count,)) if dim is None else c.with_axis(x)
    if dim is None and is_float(x.dtype):  # the median of nothing is NaN
        rows = b.pad(rows, 0, 0, c.facts.simplify(dims.if_zero(x.count, 1, 0)), math.nan)
    middle = ranked(c, rows, dims.floordiv(rows.shape[axis] + 1, 2), axis, keepdim)
    peak = b.reduce("max", rows, [axis], keepdim)
    first = place_of_extreme(replace(c, op="argmax"), rows, axis, keepdim)
    results = [
        b.where(b.apply("ne", peak, peak), *pair)
        for pair in zip((peak, first), middle, strict=True)
    ]
    results = [y if x.rank else b.reshape(y, ()) for y in results]
    return results[0] if dim is None else results


@lowers("searchsorted.Tensor searchsorted.Scalar")
def search(
    c: Call, ordered: Value, x: Operand, _int32: bool, right: bool, side: str | None, sorter: Any
) -> Value:
    b, dtype = c.b, promoted(ordered, x)
    if sorter is not None:
        ordered = take_along(b, ordered, sorter, ordered.rank - 1)
    is_right = right or side == "right"
    return insertion_points(b, b.cast(ordered, dtype), c.tensor(x, dtype), is_right)


@lowers("bucketize.Tensor")
def bucketize(c: Call, x: Value, boundaries: Value, int32: bool, right: bool) -> Value:
    return search(c, boundaries, x, int32, right, None, None)


@lowers("softmax.int _softmax")
def softmax(c: Call, x: Value, dim: int, *_: Any) -> Value:
    return c.b.reshape(c.b.softmax(c.with_axis(c.rounded(x)), [dim]), x.shape)


@lowers("log_softmax.int _log_softmax")
def log_softmax(c: Call, x: Value, dim: int, *_: Any) -> Value:
    return c.b.reshape(functions.log_softmax(c.b, c.with_axis(c.rounded(x)), [dim]), x.shape)
