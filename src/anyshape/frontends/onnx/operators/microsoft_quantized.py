"""Converters for the quantized operators of onnxruntime's `com.microsoft` domain."""

from __future__ import annotations

import numpy as np

from anyshape import dims
from anyshape.dims import Size
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.functions import logistic
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.operators.microsoft_attention import attend_packed
from anyshape.frontends.onnx.operators.microsoft_layers import embed_layer_normalization
from anyshape.frontends.onnx.operators.pooling import average_pool
from anyshape.frontends.onnx.operators.quantization import (
    along,
    as_number,
    dequantize,
    dequantize_linear,
    integer_matmul,
    quantize,
    quantize_dynamically,
    quantize_linear,
    repeat_blocks,
    requantize,
)
from anyshape.frontends.onnx.operators.recurrent import lstm
from anyshape.frontends.onnx.registry import MICROSOFT, Results, converter
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT32, UINT8, widened
from anyshape.loops.weight_formats import quantized_format
from anyshape.primitives import GraphBuilder
from anyshape.primitives.dequantize import Dequantize

converter("QuantizeLinear", domain=MICROSOFT)(quantize_linear)
converter("DequantizeLinear", domain=MICROSOFT)(dequantize_linear)


def _unpack(b: GraphBuilder, packed: Value, bits: int, count: Size) -> Value:
    """Unpacks the first `count` fields of `bits` bits from the last axis, low bits first."""
    shifts = b.constant(range(0, 8, bits), UINT8)
    fields = b.apply("shift_right", b.unsqueeze(packed, [-1]), shifts)
    flat = b.reshape(fields, (*packed.shape[:-1], packed.shape[-1] * shifts.count))
    b.facts.require(dims.le(count, flat.shape[-1]), "the packed data is too short")
    return b.apply("bit_and", b.slice(flat, -1, 0, count), 2**bits - 1)


def _bits(n: NodeContext) -> int:
    bits = n.integer("bits", 4)
    if bits not in (2, 4, 8):
        n.unsupported(f"a width of {bits} bits")
    return bits


@converter("MatMulNBits", domain=MICROSOFT, limits="with g_idx, weights are expanded when loaded")
def matmul_n_bits(n: NodeContext) -> Value:
    b, x, zeros, groups, bias = n.b, n[0], n.optional(3), n.optional(4), n.optional(5)
    depth, columns, block, bits = n.integer("K"), n.integer("N"), n.integer("block_size"), _bits(n)
    n.expect(min(depth, columns, block) > 0, "K, N and block_size must be positive")
    if n.flag("weight_prepacked"):
        n.unsupported("weight_prepacked")
    blocks, wide = dims.ceildiv(depth, block), widened(x.dtype)

    def rows(tensor: Value) -> Value:
        return b.reshape(tensor, (columns, dims.floordiv(tensor.count, columns)))

    def per_weight(per_block: Value) -> Value:
        per_block = b.cast(b.reshape(per_block, (columns, blocks)), wide)
        if groups is None:
            return repeat_blocks(b, per_block, 1, block, depth)
        return b.gather(per_block, groups, 1)

    if zeros is not None and zeros.dtype == UINT8:
        zeros = _unpack(b, rows(zeros), bits, blocks)
    data, scheme = n[1].constant, "symmetric" if zeros is None else "asymmetric"
    format = quantized_format(f"q{bits}_{scheme}", block)
    is_plain = groups is None and wide == FLOAT32 and block % format.per_word == 0
    if is_plain and data is not None and data.nbytes * 8 == columns * blocks * block * bits:
        words = np.ascontiguousarray(data).reshape(columns, -1, block * bits // 8).view("<u4")
        numbers = [b.cast(b.reshape(x, (columns, blocks)), wide) for x in (n[2], zeros) if x]
        weights = b.slice(b.emit(Dequantize(format), b.constant(words), *numbers), 1, 0, depth)
    else:
        steps = Formula(b, _unpack(b, rows(n[1]), bits, depth)).to(wide)
        steps -= 2 ** (bits - 1) if zeros is None else per_weight(zeros)
        weights = (steps * per_weight(n[2])).value
    y = b.matmul(b.cast(x, wide), b.transpose(weights, (1, 0)))
    return n.rounded(y if bias is None else b.add(y, b.cast(bias, wide)), x.dtype)


@converter("GatherBlockQuantized", domain=MICROSOFT, limits="an index out of range is an error")
def gather_block_quantized(n: NodeContext) -> Value:
    b, data, indices, scales, zeros = n.b, n[0], n[1], n[2], n.optional(3)
    axis, across = (
        b.axis(n.integer(*given), data.rank) for given in (("gather_axis", 0), ("quantize_axis", 1))
    )
    block, offset = n.integer("block_size", 128), 0
    n.expect(block > 0, f"block_size must be positive, not {block}")
    if data.dtype == UINT8:
        bits = _bits(n)
        data, offset = _unpack(b, data, bits, data.shape[-1] * (8 // bits)), 2 ** (bits - 1)
        zeros = zeros and _unpack(b, zeros, bits, scales.shape[-1])

    def chosen(tensor: Value) -> Formula:
        """Gathers first, so that a large table is never expanded."""
        if tensor is not data and axis == across:
            tensor = repeat_blocks(b, tensor, across, block, data.shape[across])
        picked = b.gather(tensor, indices, axis)
        if tensor is not data and axis != across:
            moved = across + (indices.rank - 1) * (across > axis)
            picked = repeat_blocks(b, picked, moved, block, data.shape[across])
        return as_number(n, picked, FLOAT32)

    steps = chosen(data) - (offset if zeros is None else chosen(zeros))
    return (steps * chosen(scales)).to(scales.dtype).value


def _scaled(n: NodeContext, sums: Formula, left: Value, right: Value, bias: Value | None) -> Value:
    scale = as_number(n, along(n.b, left, -2), FLOAT32) * as_number(
        n, along(n.b, right, -1), FLOAT32
    )
    y = (sums.to(FLOAT32) * scale).to(right.dtype)
    return (y if bias is None else y + bias).value


@converter("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(n: NodeContext) -> Value:
    sums = integer_matmul(n, n[0], n.optional(4), n[1], n.optional(5))
    return _scaled(n, sums, n[2], n[3], n.optional(6))


@converter("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(n: NodeContext) -> Value:
    x, scale, zero = quantize_dynamically(n.b, n[0])
    return _scaled(n, integer_matmul(n, x, zero, n[1], n.optional(3)), scale, n[2], n.optional(4))


@converter("QGemm", domain=MICROSOFT)
def quantized_gemm(n: NodeContext) -> Value:
    b, bias = n.b, n.optional(6)
    left, right = (
        b.transpose(x, (1, 0) if n.flag(f"trans{side}") else (0, 1))
        for x, side in ((n[0], "A"), (n[3], "B"))
    )
    sums = integer_matmul(n, left, n[2], right, n[5])
    sums, scale = sums if bias is None else sums + bias, b.mul(n[1], n.real("alpha", 1.0))
    if n.optional(7) is None:
        return _scaled(n, sums, scale, n[4], None)
    return requantize(n, sums, b.reshape(scale, ()), along(b, n[4], -1), n[7], n[8])


def _real(n: NodeContext, first: int) -> Formula:
    """Dequantizes input `first` with the scale and the zero point that follow it."""
    b, zero = n.b, n.optional(first + 2)
    return dequantize(n, n[first], b.reshape(n[first + 1], ()), zero and b.reshape(zero, ()))


def _quantized(n: NodeContext, y: Formula, first: int, like: Value) -> Value:
    """Quantizes `y` with the scale in input `first` and the zero point that follows it."""
    b, zero = n.b, n.optional(first + 1)
    scale = b.as_data(b.reshape(n[first], ()))
    return quantize(n, y / scale, zero and b.reshape(zero, ()), like.dtype)


@converter("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def qlinear_arithmetic(n: NodeContext) -> Value:
    function = n.op_type.removeprefix("QLinear").lower()
    return _quantized(n, _real(n, 0).apply(function, _real(n, 3)), 6, n[0])


@converter("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(n: NodeContext) -> Value:
    return _quantized(n, Formula(n.b, logistic(n.b, _real(n, 0).value)), 3, n[0])


@converter("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(n: NodeContext) -> Value:
    x = _real(n, 0)
    return _quantized(n, (x < 0).choose(x * n.real("alpha", 0.01), x), 3, n[0])


@converter("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(n: NodeContext) -> Value:
    last = n.flag("channels_last")
    mean = n.b.mean(_real(n, 0).value, range(2 - last, n[0].rank - last))
    return _quantized(n, Formula(n.b, mean), 3, n[0])


@converter("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(n: NodeContext) -> Value:
    parts = [_real(n, first).value for first in range(2, max(len(n.inputs), 3), 3)]
    return _quantized(n, Formula(n.b, n.b.concat(parts, n.integer("axis"))), 0, n[2])


@converter("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(n: NodeContext) -> Value:
    b, channels = n.b, -1 if n.flag("channels_last") else 1
    y = average_pool(n.with_inputs([b.moveaxis(_real(n, 0).value, channels, 1)]))
    return _quantized(n, Formula(b, b.moveaxis(y, 1, channels)), 3, n[0])


@converter("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(n: NodeContext) -> Value:
    axis = n.b.axis(n.integer("axis", -1), n[0].rank)
    axes = [axis] if n.integer("opset") >= 13 else range(axis, n[0].rank)
    return _quantized(n, Formula(n.b, n.b.softmax(_real(n, 0).value, axes)), 3, n[0])


@converter("QAttention", domain=MICROSOFT, limits="as Attention")
def quantized_attention(n: NodeContext) -> Results:
    sums = integer_matmul(n, n[0], n.optional(6), n[1], n.optional(7))
    return attend_packed(n, _scaled(n, sums, n[3], n[4], n[2]), n.optional(5), n.optional(8), None)


@converter("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(n: NodeContext) -> Results:
    tables = [
        n.optional(2 + i) and dequantize(n, n[2 + i], n[8 + i], n.optional(13 + i)).value
        for i in range(5)
    ]
    return embed_layer_normalization(n.with_inputs([n[0], n.optional(1), *tables, n.optional(7)]))


@converter("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(n: NodeContext) -> Results:
    b, weights = n.b, []
    for packed, first in ((n[1], 8), (n[2], 10)):
        scale, zero = (
            b.unsqueeze(x, [1] if x.rank > 1 else [1, 2]) for x in (n[first], n[first + 1])
        )
        weights.append(b.moveaxis(dequantize(n, packed, scale, zero).value, 1, 2))
    return lstm(n.with_inputs([n[0], *weights, *map(n.optional, range(3, 8))]), _through_bytes)


def _through_bytes(x: Formula) -> Formula:
    q, scale, zero = quantize_dynamically(x.b, x.value)
    return Formula(x.b, x.b.dequantize(q, zero, scale))
