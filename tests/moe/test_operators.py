"""Gating, grouped matmul and unpermute, against their references and against plain loops."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anyshape
from anyshape.frontends.onnx import OnnxSource
from anyshape.kit import Target
from anyshape.kit.checker import check
from anyshape.ops import grouped_matmul, moe_gating_top_k, moe_init_routing, moe_unpermute
from anyshape.primitives import interpret


def reference(operator, *inputs, **named):
    definition, arguments = operator.definition, operator.arguments(*inputs, **named)
    count = len(definition.inputs)
    attributes = zip((a.name for a in definition.attributes), arguments[count:], strict=True)
    return definition.reference(*arguments[:count], **dict(attributes))


def both(operator, *inputs, **named):
    return operator(*inputs, **named), reference(operator, *inputs, **named)


def gate_by_loop(
    row, bias, k, k_group=1, group_count=1, group_select_mode=0, renorm=0, norm_type=0,
    routed_scaling_factor=1.0, eps=1e-20,
):  # fmt: skip
    powers = [math.exp(x) for x in row]
    scores = [p / (1 + p) if norm_type else p / math.fsum(powers) for p in powers]
    keys = [score + (0 if bias is None else float(bias[e])) for e, score in enumerate(scores)]
    width = len(row) // group_count
    groups = [range(g * width, (g + 1) * width) for g in range(group_count)]
    groups.sort(key=lambda group: -sum(sorted(keys[e] for e in group)[-1 - group_select_mode :]))
    kept = sorted(e for group in groups[:k_group] for e in group)
    ids = sorted(kept, key=lambda e: -keys[e])[:k]
    total = sum(scores[e] for e in ids) + eps if renorm or norm_type else 1
    return [scores[e] / total * routed_scaling_factor for e in ids], ids


@pytest.mark.parametrize(
    ("biased", "options"),
    [
        (False, {"k": 2}),
        (False, {"k": 4, "group_count": 4, "k_group": 2, "renorm": 1, "eps": 0.25}),
        (True, {"k": 3, "group_count": 4, "k_group": 2, "group_select_mode": 1, "norm_type": 1}),
        (True, {"k": 8, "routed_scaling_factor": 2.5}),
    ],
)
def test_gating(biased, options):
    rng = np.random.default_rng(0)
    for tokens, experts in (1, 8), (40, 12), (300, 72), (5, 260):
        logits = rng.integers(-6, 6, (tokens, experts)).astype(np.float32) / 2  # with many ties
        bias = rng.random(experts, np.float32) if biased else None
        weights, ids = zip(*(gate_by_loop(row, bias, **options) for row in logits), strict=True)
        for got in both(moe_gating_top_k, logits, bias, **options):
            assert_array_equal(got[1], np.int32(ids), strict=True)
            assert_allclose(got[0], np.float32(weights), rtol=1e-5, strict=True)


def test_gating_names_distinct_experts_whatever_the_numbers():
    logits = np.float16([[np.nan, 0, 1, 2], [-np.inf, 3, -np.inf, -np.inf], [0, np.inf, 1, 2]])
    bias = np.float32([-np.inf, 0, -np.inf, 0])
    (weights, ids), expected = both(moe_gating_top_k, logits, bias, k=4)
    assert_array_equal(np.sort(ids), [[0, 1, 2, 3]] * 3)
    assert_array_equal(ids, expected[1])
    assert_array_equal(weights, expected[0], strict=True)
    assert moe_gating_top_k(logits[:0], bias, k=4)[0].shape == (0, 4)


def listed(sizes, kind, start):
    pairs = [(group + start, size) for group, size in enumerate(sizes) if size]
    return np.int64([np.cumsum(sizes), sizes, [*pairs, (0, 0), (-5, 99)]][kind])


@pytest.mark.parametrize(
    ("kind", "biased", "dtype"),
    [(0, True, np.float32), (1, False, ml_dtypes.bfloat16), (2, True, np.float16)],
)
def test_grouped_matmul(kind, biased, dtype):
    rng = np.random.default_rng(kind)
    for sizes, spare, inner, columns in [
        ([1, 0, 2, 0], 0, 19, 5),
        ([0, 0], 3, 4, 4),
        ([0], 0, 4, 4),
        ([], 2, 4, 4),
        ([1, 1, 30, 1, 1], 2, 16, 2100),
        ([40, 0, 13, 70], 5, 33, 70),
        ([1, 400, 1, 0, 2, 1], 0, 7, 130),
        ([2, 3], 0, 0, 4),
        ([50, 60], 0, 0, 4),
        ([50, 60], 0, 4, 0),
        ([50, 60], -70, 5, 1),
    ]:
        shapes = (sum(sizes) + spare, inner), (len(sizes), inner, columns), (len(sizes), columns)
        x, weight, bias = (rng.integers(-9, 10, shape) for shape in shapes)
        owners = [group for group, size in enumerate(sizes) for _ in range(size)]
        expected = np.zeros((len(x), columns))
        for row, group in enumerate(owners[: len(x)]):
            expected[row] = x[row] @ weight[group] + bias[group] * biased
        inputs = x.astype(dtype), weight.astype(dtype), listed(sizes, kind, 3)
        options = {"bias": bias.astype(dtype) if biased else None, "expert_start": 3}
        for got in both(grouped_matmul, *inputs, group_list_type=kind, **options):
            assert_array_equal(got, expected.astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_unpermute_skips_rows_that_are_not_named(dtype):
    rng = np.random.default_rng(0)
    for tokens, width, rows, hidden in (9, 3, 7, 5), (0, 2, 3, 4), (3, 2, 0, 4), (70, 2, 9, 4100):
        y = rng.standard_normal((rows, hidden)).astype(dtype)
        index = rng.integers(-2, rows + 2, tokens * width, np.int32)
        weights = rng.random((tokens, width), np.float32)
        y[-1:], index[index == rows - 1] = np.nan, -1
        expected = np.zeros((tokens, hidden), np.float32)
        for p, row in enumerate(index):
            if 0 <= row < rows:
                expected[p // width] += weights.flat[p] * y[row].astype(np.float32)
        for got in both(moe_unpermute, y, index, weights):
            assert_array_equal(got, expected.astype(dtype), strict=True)


@pytest.mark.parametrize("kind", [0, 2])
def test_the_chain_over_disjoint_ranges_adds_up_to_the_layer(kind):
    rng = np.random.default_rng(kind)
    x, logits, weight, bias = (
        rng.standard_normal(shape, np.float32) for shape in ((50, 6), (50, 8), (8, 6, 5), (8, 5))
    )
    weights, ids = moe_gating_top_k(logits, k=2)
    total = 0
    for start, end in (0, 3), (3, 8):
        rows, row_idx, counts, _ = moe_init_routing(
            x, ids, expert_num=8, active_expert_range=[start, end], quant_mode=-1,
            expert_tokens_num_flag=True, expert_tokens_num_type=kind,
        )  # fmt: skip
        y = grouped_matmul(rows, weight[start:end], counts, bias[start:end], kind, start)
        total += moe_unpermute(y, row_idx, weights)
    each = np.einsum("nh,nkhf->nkf", x, weight[ids]) + bias[ids]
    assert_allclose(total, np.einsum("nk,nkf->nf", weights, each), atol=1e-5)


@pytest.mark.parametrize("operator", [moe_gating_top_k, grouped_matmul, moe_unpermute])
def test_edge_sizes_stay_in_bounds(operator):
    target = Target.named("ascend910b")
    assert check(operator, target=target)


CHAIN = """
<ir_version: 10, opset_import: ["" : 20, "anyshape" : 1]>
chain (float[n, 6] x) => (float[n, 70] out) {
    logits = MatMul(x, router)
    weights, ids = anyshape.moe_gating_top_k <k = 2> (logits)
    rows, row_idx, ends, scales = anyshape.moe_init_routing
        <expert_num = 4, quant_mode = -1, expert_tokens_num_flag = 1> (x, ids)
    y = anyshape.grouped_matmul(rows, experts, ends)
    out = anyshape.moe_unpermute(y, row_idx, weights)
}
"""


def test_the_chain_in_a_graph_with_constant_weights():
    rng, graph = np.random.default_rng(0), onnx.parser.parse_model(CHAIN)
    router, experts = (rng.standard_normal(shape, np.float32) for shape in ((6, 4), (4, 6, 70)))
    for name, array in ("router", router), ("experts", experts):
        graph.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model, module = anyshape.compile(graph), OnnxSource(graph).to_module()
    for tokens in 1, 0, 90:
        x = rng.standard_normal((tokens, 6), np.float32)
        weights, ids = reference(moe_gating_top_k, x @ router, k=2)
        expected = np.einsum("nk,nh,nkhf->nf", weights, x, experts[ids])
        assert_allclose(model(x)["out"], expected, atol=1e-5)
        assert_allclose(interpret(module, [x])[0], expected, atol=1e-5)
    assert model.stats.compilations == 1 and not model.stats.fallbacks


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


VALID = {
    moe_gating_top_k: {"logits": ones(3, 8), "k": 2},
    grouped_matmul: {
        "x": ones(3, 4), "weight": ones(2, 4, 5), "group_list": np.int64([1, 3]), "bias": ones(2, 5)
    },
    moe_unpermute: {"y": ones(3, 4), "expanded_row_idx": np.int32([0, 1]), "weights": ones(1, 2)},
}  # fmt: skip


@pytest.mark.parametrize(
    ("operator", "change", "message"),
    [
        (moe_gating_top_k, {"logits": ones(8)}, "rank 2"),
        (moe_gating_top_k, {"logits": ones(3, 1)}, "k must be at most"),
        (moe_gating_top_k, {"k": 0}, "k must be at least"),
        (moe_gating_top_k, {"bias": ones(7)}, "bias must have one entry"),
        (moe_gating_top_k, {"group_count": 3}, "group_count must divide"),
        (moe_gating_top_k, {"k_group": 2}, "k_group"),
        (moe_gating_top_k, {"norm_type": 2}, "norm_type"),
        (grouped_matmul, {"weight": ones(2, 3, 5)}, "weight must have a row"),
        (grouped_matmul, {"weight": ones(2, 4, 5, dtype=np.float16)}, "dtype of x"),
        (grouped_matmul, {"bias": ones(1, 5)}, "bias must have a row"),
        (grouped_matmul, {"group_list": np.int64([3])}, "an entry for each group"),
        (grouped_matmul, {"group_list": np.int64([3, 1])}, "gives a group -2 rows"),
        (grouped_matmul, {"group_list": np.int64([[2, 1]]), "group_list_type": 2}, "names group 2"),
        (grouped_matmul, {"group_list_type": 2}, "pair"),
        (grouped_matmul, {"group_list_type": 3}, "group_list_type"),
        (moe_unpermute, {"weights": ones(2, 2)}, "an entry for each weight"),
        (moe_unpermute, {"expanded_row_idx": ones(2)}, "dtype of expanded_row_idx"),
    ],
)
def test_refusals(operator, change, message):
    with pytest.raises(ValueError, match=message):
        operator(**{**VALID[operator], **change})
