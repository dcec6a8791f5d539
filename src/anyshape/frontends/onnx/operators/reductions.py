"""Converters for reductions, prefix scans, ArgMax, ArgMin and TopK."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.frontends.layers.functions import log_sum_exp
from anyshape.frontends.layers.indexing import position_of_extreme, take_along
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import FLOAT64, INT64, is_float, widened
from anyshape.primitives import GraphBuilder

_PLAIN = {"ReduceSum": "sum", "ReduceProd": "prod", "ReduceMax": "max", "ReduceMin": "min"}
_THROUGH_REALS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


@converter(*_PLAIN, *_THROUGH_REALS, "ReduceMean", "ReduceL1", "ReduceSumSquare")
def reduction(n: NodeContext) -> Value:
    b, x = n.b, n[0]
    given = n.optional(1)
    axes: Sequence[int] = n.known_ints(given, "the axes") if given else n.integers("axes", [])
    if not axes and not n.flag("noop_with_empty_axes"):
        axes = range(x.rank)
    wide = b.cast(x, _working_type(n.op_type, x.dtype))
    result = b.cast(_reduced(b, n.op_type, wide, axes), x.dtype)
    return result if n.flag("keepdims", True) else b.squeeze(result, axes)


def _working_type(op_type: str, dtype: DType) -> DType:
    if is_float(dtype):
        return widened(dtype)
    if op_type == "ReduceMean" and dtype.itemsize < 8:  # the sum need not fit where the mean does
        return INT64
    return FLOAT64 if op_type in _THROUGH_REALS else dtype


def _reduced(b: GraphBuilder, op_type: str, x: Value, axes: Sequence[int]) -> Value:
    match op_type:
        case "ReduceMean":  # ONNX leaves the mean of nothing open, and onnxruntime gives 0
            count = dims.product(x.shape[axis] for axis in b.axes(axes, x.rank))
            return b.div(b.reduce("sum", x, axes), b.facts.simplify(dims.maximum(count, 1)))
        case "ReduceL1":
            return b.reduce("sum", b.apply("abs", x), axes)
        case "ReduceSumSquare":
            return b.reduce("sum", b.mul(x, x), axes)
        case "ReduceL2":
            return b.apply("sqrt", b.reduce("sum", b.mul(x, x), axes))
        case "ReduceLogSum":
            return b.apply("log", b.reduce("sum", x, axes))
        case "ReduceLogSumExp":
            return log_sum_exp(b, x, axes)
    return b.reduce(_PLAIN[op_type], x, axes)


@converter(
    "ArgMax",
    "ArgMin",
    limits="a NaN is the extreme, as in NumPy and onnx's reference; onnxruntime has no fixed rule",
)
def arg_extreme(n: NodeContext) -> Value:
    b, x = n.b, n[0]
    axis = b.axis(n.integer("axis", 0), x.rank)
    n.facts.require(dims.le(1, x.shape[axis]), "an empty axis has no extreme")
    places = position_of_extreme(b, n.op_type[3:].lower(), x, axis, n.flag("select_last_index"))
    return places if n.flag("keepdims", True) else b.squeeze(places, [axis])


@converter("TopK")
def top_k(n: NodeContext) -> Sequence[Value]:
    b, x = n.b, n[0]
    axis = b.axis(n.integer("axis", -1), x.rank)
    count = n.integer("k") if n.opset < 10 else b.item(n[1])
    places = b.argsort(x, axis, count, descending=n.flag("largest", True))
    return take_along(b, x, places, axis), places


@converter("CumSum", "CumProd")
def running(n: NodeContext) -> Value:
    b, x = n.b, n[0]
    (given,) = n.known_ints(n[1], "the axis")
    axis, kind = b.axis(given, x.rank), n.op_type[3:].lower()
    x = b.flip(x, axis) if n.flag("reverse") else x
    if n.flag("exclusive"):
        x = b.slice(b.pad(x, axis, 1, 0, int(kind == "prod")), axis, 0, x.shape[axis])
    result = b.cumulative(kind, x, axis)
    return b.flip(result, axis) if n.flag("reverse") else result
