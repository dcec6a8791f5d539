"""Converters for casts between element types."""

from __future__ import annotations

from onnx import TensorProto

from anyshape.frontends.layers.float_sizes import truncated
from anyshape.frontends.onnx import narrow_types
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import Strings, converter
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, UINT8, is_computable, is_float, is_integer


@converter("Cast", "CastLike", since=6, limits="not between strings and numbers")
def cast(n: NodeContext) -> Value | Strings:
    if isinstance(strings := n.inputs[0], Strings) and (
        n.integer("to", 0) == TensorProto.STRING
        or isinstance(n.inputs[1:2] and n.inputs[1], Strings)
    ):
        return strings
    b, x = n.b, n[0]
    dtype = n.dtype("to") if n.op_type == "Cast" else n[1].dtype
    if x.dtype == dtype:
        return x
    if not is_computable(x.dtype):
        x = narrow_types.decode(b, x)
    if not is_computable(dtype):
        rounding = n.choice("round_mode", "up", "down", "nearest")
        return narrow_types.encode(b, x, dtype, n.flag("saturate", True), rounding)
    return truncated(b, x, dtype) if is_float(x.dtype) and is_integer(dtype) else b.cast(x, dtype)


@converter("BitCast")
def bit_cast(n: NodeContext) -> Value:
    b, x, dtype = n.b, n[0], n.dtype("to")
    if x.dtype == BOOL:
        x = b.cast(x, UINT8)
    if dtype == BOOL:
        return b.cast(b.bitcast(x, UINT8), dtype)
    return b.bitcast(x, dtype)
