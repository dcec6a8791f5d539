"""Converters for linear quantization, and for quantized matmuls and convolutions.

Their sums are exact in int32.
"""

from __future__ import annotations

import ml_dtypes

from anyshape import dims
from anyshape.dims import Size, eq
from anyshape.frontends.layers.convolution import add_bias
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.slicing import repeat_elements
from anyshape.frontends.layers.windows import channels_first
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.narrow_types import decode, encode
from anyshape.frontends.onnx.operators.convolution import convolve
from anyshape.frontends.onnx.registry import Results, converter
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import FLOAT32, INT32, UINT8, is_computable, is_float, widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import expect, replaced, require_same_shape
from anyshape.primitives.linear_quantization import BYTES


def as_number(n: NodeContext, x: Value, dtype: DType) -> Formula:
    """Casts `x` to `dtype`, also from a narrow type such as float8 or int4."""
    x = n.b.as_data(x)  # each layer has scales and zero points of its own
    return Formula(n.b, x if is_computable(x.dtype) else decode(n.b, x)).to(dtype)


def repeat_blocks(b: GraphBuilder, x: Value, axis: int, block: int, length: Size) -> Value:
    """Repeats each element of `axis` `block` times, and cuts the result off at `length`."""
    blocks = dims.ceildiv(length, block)
    b.facts.require(eq(x.shape[axis], blocks), "there must be one scale per block")
    return b.slice(repeat_elements(b, x, axis, block), axis, 0, length)


def _spread(n: NodeContext, parameter: Value) -> Value:
    """Shapes a scale or zero point (per tensor, axis or block) to broadcast to the input."""
    b, x, block = n.b, n[0], n.integer("block_size", 0)
    if parameter.count == 1 and (parameter.rank <= 1 or not block):
        return b.reshape(parameter, ())
    axis = b.axis(n.integer("axis", 1), x.rank)
    if not block:
        n.expect(parameter.rank == 1, f"a scale per axis must have rank 1, not {parameter.rank}")
        shape = replaced([1] * x.rank, axis, parameter.count)
        return b.broadcast_to(b.reshape(parameter, shape), x.shape)
    n.expect(block > 0 and parameter.rank == x.rank, "a scale per block needs the input's rank")
    spread = repeat_blocks(b, parameter, axis, block, x.shape[axis])
    require_same_shape(n.facts, spread.shape, x.shape, "the input and its scales")
    return spread


def quantize(n: NodeContext, steps: Formula, zero: Value | None, dtype: DType) -> Value:
    """Rounds `steps`, which is `x / scale`, adds the zero point, and saturates to `dtype`."""
    whole = "int" in dtype.name
    steps = steps.to(widened(steps.value.dtype))
    if dtype in BYTES and steps.value.dtype == FLOAT32:
        return n.b.quantize(steps.value, as_number(n, zero, INT32).value if zero else 0, dtype)
    steps = steps.apply("round") if whole else steps
    if zero is not None:
        offset = as_number(n, zero, steps.value.dtype)
        steps = steps + offset if whole else steps - (0 - offset)  # keeps -0
    if whole:
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        steps = steps.clip(int(limits.min), int(limits.max))
    if is_computable(dtype):
        return steps.to(dtype).value
    return encode(n.b, steps.value, dtype, n.flag("saturate", True))


def dequantize(n: NodeContext, x: Value, scale: Value, zero: Value | None) -> Formula:
    """Returns `(x - zero) * scale`, in at least float32."""
    dtype = widened(scale.dtype) if is_float(scale.dtype) else FLOAT32
    factor = as_number(n, scale, dtype)
    if zero is not None:
        n.expect(zero.dtype == x.dtype, f"the zero point must be {x.dtype}, not {zero.dtype}")
    if x.dtype in BYTES and dtype == FLOAT32:
        offset = as_number(n, zero, INT32).value if zero else 0
        return Formula(n.b, n.b.dequantize(x, offset, factor.value))
    steps = as_number(n, x, dtype)
    return (steps if zero is None else steps - as_number(n, zero, dtype)) * factor


@converter("QuantizeLinear")
def quantize_linear(n: NodeContext) -> Value:
    x, scale, zero = n[0], n[1], n.optional(2)
    dtype = n.dtype("output_dtype", UINT8 if zero is None else zero.dtype)
    n.expect(zero is None or zero.dtype == dtype, "output_dtype must be that of the zero point")
    precision = n.dtype("precision", scale.dtype if is_float(scale.dtype) else FLOAT32)
    steps = as_number(n, x, precision) / as_number(n, _spread(n, scale), precision)
    return quantize(n, steps, zero and _spread(n, zero), dtype)


@converter("DequantizeLinear")
def dequantize_linear(n: NodeContext) -> Value:
    scale, zero = n[1], n.optional(2)
    y = dequantize(n, n[0], _spread(n, scale), zero and _spread(n, zero))
    return y.to(n.dtype("output_dtype", scale.dtype)).value


@converter("DynamicQuantizeLinear")
def dynamic_quantize_linear(n: NodeContext) -> Results:
    return quantize_dynamically(n.b, n[0])


def quantize_dynamically(b: GraphBuilder, tensor: Value) -> tuple[Value, Value, Value]:
    """Returns the tensor quantized to uint8, its scale and its zero point."""
    expect(tensor.dtype == FLOAT32, b.facts, f"the input must be float32, not {tensor.dtype}")
    x, everything = Formula(b, tensor), range(tensor.rank)
    low = x.reduce("min", *everything, keepdims=False).min(0)
    high = x.reduce("max", *everything, keepdims=False).max(0)
    scale = (low < high).choose((high - low) / 255, 1)
    zero = b.quantize((-low / scale).value, 0, UINT8)
    return b.quantize((x / scale).value, zero, UINT8), scale.value, zero


def centred(n: NodeContext, x: Value, zero: Value | None) -> Value:
    """`x - zero`, as int32 unless `x` is a narrow float."""
    dtype = INT32 if "int" in x.dtype.name else FLOAT32
    steps = as_number(n, x, dtype)
    if zero is None:
        return steps.value
    n.expect(zero.dtype == x.dtype, f"the zero point must be {x.dtype}, not {zero.dtype}")
    return (steps - n.b.broadcast_to(as_number(n, zero, dtype).value, x.shape)).value


def along(b: GraphBuilder, parameter: Value, axis: int) -> Value:
    """Lays a vector along the negative `axis`, or makes it a scalar if it has one element."""
    if parameter.count == 1:
        return b.reshape(parameter, ())
    if parameter.rank > 1:
        return parameter
    return b.reshape(parameter, (parameter.count, *[1] * (-1 - axis)))


def integer_matmul(
    n: NodeContext, left: Value, left_zero: Value | None, right: Value, right_zero: Value | None
) -> Formula:
    """A zero point is for the whole tensor, each row on the left, or each column on the right."""
    b = n.b
    rows = centred(n, left, left_zero and along(b, left_zero, -2))
    return Formula(b, b.matmul(rows, centred(n, right, right_zero and along(b, right_zero, -1))))


@converter("MatMulInteger")
def matmul_integer(n: NodeContext) -> Value:
    return integer_matmul(n, n[0], n.optional(2), n[1], n.optional(3)).value


@converter("QLinearMatMul")
def qlinear_matmul(n: NodeContext) -> Value:
    b = n.b
    sums = integer_matmul(n, n[0], n[2], n[3], n[5])
    return requantize(n, sums, along(b, n[1], -2), along(b, n[4], -1), n[6], n[7])


def requantize(
    n: NodeContext, sums: Formula, left: Value, right: Value, scale: Value, zero: Value
) -> Value:
    """Quantizes a matmul's sums to `scale` and `zero`. Its operands had scales `left`, `right`."""
    a, b, y = (as_number(n, x, FLOAT32) for x in (left, right, along(n.b, scale, -2)))
    return quantize(n, sums.to(FLOAT32) * (a * b / y), along(n.b, zero, -2), zero.dtype)


def _integer_convolution(
    n: NodeContext, x: Value, x_zero: Value | None, weights: Value, weight_zero: Value | None
) -> Value:
    b = n.b
    filters = centred(n, weights, weight_zero and along(b, weight_zero, -weights.rank))
    return convolve(n, centred(n, x, x_zero and b.reshape(x_zero, ())), filters)


@converter("ConvInteger")
def conv_integer(n: NodeContext) -> Value:
    return channels_first(n.b, _integer_convolution(n, n[0], n.optional(2), n[1], n.optional(3)))


@converter("QLinearConv")
def qlinear_conv(n: NodeContext) -> Value:
    b = n.b
    sums = Formula(b, add_bias(n.b, _integer_convolution(n, n[0], n[2], n[3], n[5]), n.optional(8)))
    y = requantize(n, sums, b.reshape(n[1], ()), along(b, n[4], -1), b.reshape(n[6], ()), n[7])
    return channels_first(b, y)
