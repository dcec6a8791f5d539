"""Attention, rotary embeddings, and the fused layers of optimised transformer files."""

import numpy as np
import pytest
from frontends.layers.single_node import MICROSOFT, between, calls, check, fed, model_of, random

import anyshape

SIZES = calls("n s past total", (1, 1, 6, 7), (2, 5, 0, 5), (1, 19, 20, 39), (3, 1, 1, 2))
HIDDEN = fed("n", "s", 32)


def cache(heads, size=8):
    return fed("n", heads, "past", size)


def tables(pairs):
    angles = random(50, pairs)
    return [np.cos(angles), np.sin(angles)]


def positions(*shape):
    return fed(*shape, dtype=np.int64, make=between(0, 20))


def padding_mask(*shape):
    """Keeps the first key, and most others."""

    def make(shape, _):
        return random(*shape, dtype=bool) | (np.arange(shape[-1]) == 0)

    return fed(*shape, dtype=np.int32, make=make)


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {"is_causal": 1}),
        (fed("s", "total"), {"softcap": 2.0, "scale": 0.3}),
        (fed("n", 1, "s", "total", dtype=bool), {}),
    ],
)
def test_attention(mask, options):
    operands = [HIDDEN, fed("n", "s", 16), fed("n", "s", 24), mask, cache(2), cache(2, 12)]
    options |= {"q_num_heads": 4, "kv_num_heads": 2}
    check("Attention", operands, SIZES, opset=23, outputs=3, **options)


def test_query_that_sees_no_key_gives_zeros_but_nan_stays():
    x = fed(1, 1, "s", 8)
    model = anyshape.compile(model_of("Attention", [x, x, x, fed("s", "s", dtype=bool)], opset=23))
    queries, keys = random(1, 1, 3, 8), random(1, 1, 3, 8)
    queries[0, 0, 2] = np.nan
    y = model(queries, keys, keys, np.tri(3, k=-1, dtype=bool))["y0"][0, 0]
    np.testing.assert_allclose(y, [np.zeros(8), keys[0, 0, 0], np.full(8, np.nan)], 1e-6)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rotated", [4, 8])
def test_rotary_embedding(interleaved, rotated):
    options = {"interleaved": interleaved, "rotary_embedding_dim": rotated, "num_heads": 4}
    angles = tables(rotated // 2)
    check("RotaryEmbedding", [HIDDEN, *angles, positions("n", "s")], SIZES, opset=23, **options)
    check("RotaryEmbedding", [HIDDEN, positions(1), *angles], SIZES, domain=MICROSOFT, **options)


@pytest.mark.parametrize(
    "mask",
    [
        None,
        fed("n", dtype=np.int32, make=between(1, "s")),
        padding_mask("n", "s"),
        padding_mask("n", "s", "s"),
    ],
)
def test_packed_attention(mask):
    operands = [HIDDEN, random(32, 88) / 6, random(88), mask, None, fed(1, 4, "s", "s")]
    options = {"num_heads": 4, "qkv_hidden_sizes": [32, 32, 24]}
    check("Attention", operands, SIZES, domain=MICROSOFT, **options)


def test_packed_attention_with_a_past():
    past = fed(2, "n", 4, "past", 8)
    operands = [HIDDEN, random(32, 96) / 6, random(96), padding_mask("n", "total"), past]
    check("Attention", operands, SIZES, domain=MICROSOFT, outputs=2, num_heads=4, unidirectional=1)


@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention(causal):
    mask, bias = padding_mask("n", "total"), fed("n", 1, "s", "total")
    operands = [HIDDEN, HIDDEN, HIDDEN, random(96), mask, bias, cache(4), cache(4)]
    options = {"outputs": 3, "num_heads": 4, "unidirectional": causal}
    check("MultiHeadAttention", operands, SIZES, domain=MICROSOFT, **options)


def test_cross_attention_on_keys_split_into_heads():
    memory = fed("n", 4, "total", 8)
    operands = [HIDDEN, memory, memory, random(96)]
    check("MultiHeadAttention", operands, SIZES, domain=MICROSOFT, num_heads=4)


def group_query_operands(packed=False):
    ends = fed("n", dtype=np.int32, make=lambda shape, sizes: np.full(shape, sizes["total"] - 1))
    total = fed(dtype=np.int32, make=lambda _, sizes: sizes["total"])
    shared = fed("n", "s", 32)
    qkv = [fed("n", "s", 128), None, None] if packed else [fed("n", "s", 64), shared, shared]
    return [*qkv, cache(2, 16), cache(2, 16), ends, total]


GROUPS = {"domain": MICROSOFT, "outputs": 3, "num_heads": 4, "kv_num_heads": 2}


@pytest.mark.parametrize(
    "options", [{}, {"local_window_size": 3}, {"softcap": 1.5, "smooth_softmax": 1}]
)
def test_group_query_attention(options):
    check("GroupQueryAttention", group_query_operands(), SIZES, **GROUPS, **options)


def test_packed_group_query_attention_with_rotation_bias_and_sinks():
    extras = [*tables(8), None, fed(1, 4, "s", "total"), random(4)]
    operands = [*group_query_operands(packed=True), *extras]
    check("GroupQueryAttention", operands, SIZES, do_rotary=1, **GROUPS)


def test_group_query_attention_on_sequences_of_unequal_length():
    operands = group_query_operands()
    operands[5] = fed("n", dtype=np.int32, make=between(0, "total"))
    sizes = calls("n s past total", (3, 1, 9, 10), (4, 1, 20, 8))
    check("GroupQueryAttention", [*operands, *tables(8)], sizes, do_rotary=1, **GROUPS)


@pytest.mark.parametrize(
    ("op_type", "operands"),
    [
        ("SkipLayerNormalization", [HIDDEN, fed(1, "s", 32), fed(32), fed(32), fed(32)]),
        ("SkipSimplifiedLayerNormalization", [HIDDEN, HIDDEN, fed(32), fed(32)]),
        ("Gelu", [HIDDEN]),
        ("BiasGelu", [HIDDEN, fed(32)]),
        ("FastGelu", [HIDDEN, fed(32)]),
        ("QuickGelu", [HIDDEN]),
    ],
)
def test_fused_layer(op_type, operands):
    check(op_type, operands, SIZES, domain=MICROSOFT, outputs=4 if "Skip" in op_type else 1)


def test_simplified_layer_normalization():
    check("SimplifiedLayerNormalization", [HIDDEN, random(32)], SIZES, outputs=2)


def test_embed_layer_normalization():
    words, segments = (fed("n", "s", dtype=np.int32, make=between(0, end)) for end in (30, 2))
    embeddings = [random(rows, 24) for rows in (30, 19, 2)]
    operands = [words, segments, *embeddings, random(24), random(24), padding_mask("n", "s")]
    check("EmbedLayerNormalization", operands, SIZES, domain=MICROSOFT, outputs=3)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("Clip", [0.0, 6.0]), ("HardSigmoid", [0.1, 0.4])],
)
def test_fused_conv(activation, parameters):
    operands = [fed("n", 3, "s"), random(5, 3, 1), random(5), fed("n", 5, "s")]
    options = {"activation": activation, "activation_params": parameters}
    check("FusedConv", operands, SIZES, domain=MICROSOFT, **options)


def test_fused_gemm():
    options = {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1}
    check("FusedGemm", [fed("s", 8), random(5, 8), random(5)], SIZES, domain=MICROSOFT, **options)


def test_fused_matmul():
    operands = [fed("s", "n", 8), fed("n", "total", 8)]
    check(
        "FusedMatMul",
        operands,
        SIZES,
        domain=MICROSOFT,
        alpha=0.5,
        transB=1,
        transBatchA=1,
        transBatchB=0,
    )
