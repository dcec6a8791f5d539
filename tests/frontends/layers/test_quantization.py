import numpy as np
import onnx
import pytest
from frontends.layers.single_node import (
    MICROSOFT,
    between,
    calls,
    check,
    compare,
    fed,
    feed_of,
    floats,
    model_of,
    random,
)
from onnx import helper
from onnx.reference import ReferenceEvaluator

SIZES = calls("n h w", (1, 3, 4), (2, 5, 35), (3, 18, 7))
U8, I8 = np.uint8, np.int8


def scales(*shape):
    return np.asarray(abs(random(*shape)) / 50 + 0.01, np.float32)


def quantized(*shape, dtype=U8):
    """A tensor, its scale and its zero point."""
    return [fed(*shape, dtype=dtype), scales(), random(dtype=dtype) // 2]


@pytest.mark.parametrize("dtype", [U8, I8, np.int16])
@pytest.mark.parametrize("shape", [(), (4,)])
def test_per_tensor_and_per_axis(dtype, shape):
    parameters = [scales(*shape), random(*shape, dtype=dtype)]
    check("QuantizeLinear", [fed("n", 4, "w"), *parameters], SIZES)
    check("DequantizeLinear", [fed("n", 4, "w", dtype=dtype), *parameters], SIZES)


def test_blocks_of_a_dynamic_axis():
    sizes = calls("n w blocks", (2, 8, 2), (3, 9, 3), (1, 2, 1))
    parameters = [fed("n", "blocks", make=between(0.01, 0.1)), fed("n", "blocks", dtype=I8)]
    check("QuantizeLinear", [fed("n", "w"), *parameters], sizes, block_size=4)
    check("DequantizeLinear", [fed("n", "w", dtype=I8), *parameters], sizes, block_size=4)


@pytest.mark.parametrize("make", [None, between(1, 2), between(0, 0)])
def test_dynamic_quantize(make):
    check("DynamicQuantizeLinear", [fed("n", "w", make=make)], SIZES, outputs=3)


def test_matmul_integer_is_exact_beyond_float32():
    large = fed("n", "h", 700, dtype=U8, make=between(250, 256))
    weights = random(700, 21, dtype=U8) | 0xF0
    check("MatMulInteger", [large, weights, U8(1), random(21, dtype=U8) % 4], SIZES)


def test_qlinear_matmul():
    weights = [random(9, 21, dtype=U8), scales(21), random(21, dtype=U8)]
    check(
        "QLinearMatMul", [*quantized("n", "h", 9), *weights, scales() * 9, U8(99)], SIZES, steps=1
    )


def test_integer_convolutions():
    x, scale, zero = quantized("n", 4, "h", "w")
    weights, options = random(6, 2, 3, 3, dtype=U8), {"pads": [1] * 4, "group": 2}
    check("ConvInteger", [x, weights, zero, U8(120)], SIZES, **options)
    bias = random(6, dtype=np.int16).astype(np.int32)
    operands = [x, scale, zero, weights, scales(6), U8(120), scales() * 9, U8(99), bias]
    check("QLinearConv", operands, SIZES, steps=1, **options)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_matmul_n_bits(bits, with_zeros):
    zeros = random(19, -(-3 * bits // 8), dtype=U8) if with_zeros else None
    operands = [fed("n", "h", 80), random(19, 3, 4 * bits, dtype=U8), scales(19, 3), zeros]
    options = {"K": 80, "N": 19, "bits": bits, "block_size": 32}
    check("MatMulNBits", [*operands, None, random(19)], SIZES, domain=MICROSOFT, **options)


@pytest.mark.parametrize("with_zeros", [False, True])
def test_gather_block_quantized(with_zeros):
    ids = fed("n", "h", dtype=np.int64, make=between(0, 11))
    zeros = random(11, 2, dtype=U8) if with_zeros else None
    operands = [random(11, 24, dtype=U8), ids, scales(11, 3), zeros]
    check("GatherBlockQuantized", operands, SIZES, domain=MICROSOFT, block_size=16)


def test_products_with_a_float_result():
    x, scale, zero = quantized("n", 9)
    weights, steps, zeros = random(9, 21, dtype=U8), scales(21), random(21, dtype=U8)
    for op_type, operands in {
        "MatMulIntegerToFloat": [x, weights, scale, steps, zero, zeros, random(21)],
        "DynamicQuantizeMatMul": [fed("n", 9), weights, steps, zeros, random(21)],
        "QGemm": [x, scale, zero, weights, steps, zeros],
    }.items():
        check(op_type, operands, SIZES, domain=MICROSOFT)


@pytest.mark.parametrize(
    ("op_type", "count"),
    [("Add", 2), ("Mul", 2), ("Sigmoid", 1), ("LeakyRelu", 1), ("GlobalAveragePool", 1)],
)
def test_qlinear_operator(op_type, count):
    operands = [x for _ in range(count) for x in quantized("n", 3, "h", "w")]
    result = [floats(0.04)[0], U8(50)]
    check(f"QLinear{op_type}", [*operands, *result], SIZES, domain=MICROSOFT, steps=1)


def test_qlinear_concat():
    operands = [scales(), U8(50), *quantized("n", "h"), *quantized("n", "w")]
    check("QLinearConcat", operands, SIZES, domain=MICROSOFT, steps=1, axis=1)


def test_qlinear_average_pool_and_softmax():
    operands = [*quantized("n", 3, "h", "w"), floats(1 / 256)[0], U8(0)]
    options = {"domain": MICROSOFT, "steps": 1}
    check("QLinearAveragePool", operands, SIZES, kernel_shape=[2, 2], channels_last=1, **options)
    model = model_of("QLinearSoftmax", operands, domain=MICROSOFT)
    model.graph.node[0].attribute.extend(map(helper.make_attribute, ("axis", "opset"), (2, 11)))
    compare(model, [feed_of(operands, sizes) for sizes in SIZES], steps=1)


def test_quantized_attention():
    x, scale, zero = quantized("n", "h", 16)
    lengths = fed("n", dtype=np.int32, make=between(1, "h"))
    weights = random(16, 48, dtype=U8)
    operands = [x, weights, random(48), scale, scales(48) / 20, lengths, zero, U8(128)]
    check("QAttention", operands, SIZES, domain=MICROSOFT, num_heads=2)


def test_quantized_embeddings():
    words, segments = (fed("n", "h", dtype=np.int32, make=between(0, end)) for end in (30, 2))
    tables = [random(*rows, 24, dtype=U8) for rows in ([30], [19], [2], [], [])]
    parameters = [*scales(5), *random(5, dtype=U8)]
    operands = [words, segments, *tables, None, *parameters]
    check("QEmbedLayerNormalization", operands, SIZES, domain=MICROSOFT, outputs=2)


def test_lstm_with_quantized_weights():
    weights = [random(1, rows, 20, dtype=U8) for rows in (3, 5)]
    parameters = [scales(1, 20) / 8, np.full((1, 20), 128, U8), scales(1) / 8, np.full(1, 120, U8)]
    operands = [fed("h", "n", 3), *weights, random(1, 40), *[None] * 4, *parameters]
    check("DynamicQuantizeLSTM", operands, SIZES, domain=MICROSOFT, hidden_size=5)


BLOCKS = {
    32: {
        "q4_0": 18,
        "q4_1": 20,
        "q5_0": 22,
        "q5_1": 24,
        "q8_0": 34,
        "q8_1": 36,
        "iq4_nl": 18,
        "mxfp4": 17,
    },
    64: {"q2_0": 18},
    128: {"q1_0": 18},
    256: {
        "q2_k": 84,
        "q3_k": 110,
        "q4_k": 144,
        "q5_k": 176,
        "q6_k": 210,
        "iq4_xs": 136,
        "tq2_0": 66,
    },
}


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="this onnx lacks the operator")
@pytest.mark.parametrize(
    ("name", "elements", "width"),
    [(name, elements, width) for elements in BLOCKS for name, width in BLOCKS[elements].items()],
)
def test_block_format(name, elements, width):
    def reference(model, feeds):
        with np.errstate(all="ignore"):
            return [ReferenceEvaluator(model).run(None, feed) for feed in feeds]

    options = {"format": f"gguf:{name}", "shape": [3, 2 * elements], "opset": 29}
    operands = [fed(6 * width, dtype=U8)]
    check("DequantizePacked", operands, [{}] * 20, peer=reference, tolerance=1e-6, **options)
