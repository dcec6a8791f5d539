import itertools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from anyshape import kit, ops
from anyshape.kit.checker import compare

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("vectors/*.json"))
    for case in json.loads(path.read_text())
]
# Few cores and a tiny buffer, so that small calls already go in pieces.
TINY = kit.Target("tiny", cores=3, buffer_bytes=4096 + 256)


def array(spec):
    return np.array(spec["data"]).astype(spec["dtype"]).reshape(spec["shape"])


@pytest.mark.parametrize(
    "case", [c for c in CASES if "outputs" in c], ids=lambda case: case["name"]
)
def test_the_references_give_the_vectors(case):
    operator = getattr(ops, case["op"])
    arguments = operator.arguments(
        **{k: array(spec) for k, spec in case["inputs"].items()}, **case["attrs"]
    )
    count = len(operator.definition.inputs)
    attributes = {
        a.name: x for a, x in zip(operator.definition.attributes, arguments[count:], strict=True)
    }
    results = operator.definition.reference(*arguments[:count], **attributes)
    for got, spec in zip(
        results if isinstance(results, tuple) else [results], case["outputs"], strict=True
    ):
        rows = slice(spec["valid_rows"])
        np.testing.assert_allclose(
            got[rows].astype(float), array(spec)[rows].astype(float), 1e-5, 1e-5
        )


@pytest.mark.parametrize("target", [None, kit.Target.named("ascend950")], ids=["cpu", "ascend"])
@pytest.mark.parametrize(
    "name", ["moe_init_routing", "scatter_mean", "scatter_mean_grad", "scatter_count"]
)
def test_edge_shapes(name, target):
    assert kit.check(getattr(ops, name), target=target) >= len(kit.checker.EDGE_SIZES)


QUANTISATIONS = [(-1, None), (-1, "tokens"), (0, "one"), (1, None), (1, "row"), (1, "experts")]
ORDERS = [  # drop/pad, row_idx_type, the type of counts, the range
    *(
        (0, rows, counts, span)
        for (rows, counts), span in zip(
            itertools.product((0, 1), (None, 0, 1, 2)), itertools.cycle([[], [2, 6], [0, 1]])
        )
    ),
    (1, 0, None, []),
    (1, 0, 1, []),
]


@pytest.mark.parametrize(
    ("seed", "modes"), list(enumerate(itertools.product(QUANTISATIONS, ORDERS)))
)
def test_every_combination_of_routing_modes(seed, modes):
    (quant_mode, scaled), (drops, row_idx_type, counts, span) = modes
    rng = np.random.default_rng(seed)
    dtype = [np.float32, np.float16, ml_dtypes.bfloat16][seed % 3]
    start, end = span or (0, 7)
    for tokens, hidden, k in ((1, 1, 1), (9, 150, 3), (5, 0, 2), (4, 3, 0), (4500, 5, 3)):
        scales = {
            "tokens": (tokens,),
            "one": (1,),
            "row": (1, hidden),
            "experts": (end - start, hidden),
        }
        example = {
            "x": (rng.standard_normal((tokens, hidden)) * rng.integers(0, 90, (tokens, 1))).astype(
                dtype
            ),
            "expert_idx": rng.integers(-1, 8, (tokens, k)).astype([np.int32, np.int64][seed % 2]),
            "scale": rng.standard_normal(scales[scaled], np.float32) if scaled else None,
            "offset": np.float32([3.5]),
            "active_num": int(rng.integers(-1, tokens * k + 2)),
            "expert_capacity": int(rng.integers(1, tokens + 1)),
            "expert_num": 7,
            "drop_pad_mode": drops,
            "expert_tokens_num_type": counts or 0,
            "expert_tokens_num_flag": counts is not None,
            "quant_mode": quant_mode,
            "active_expert_range": span,
            "row_idx_type": row_idx_type,
        }
        compare(ops.moe_init_routing, example, TINY)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_scatter_mean_sums_in_order_on_any_number_of_cores(dtype):
    rng = np.random.default_rng(0)
    src, out = (rng.standard_normal((2, n, 3, 40)).astype(dtype) for n in (3000, 50))
    index = (50 * rng.random((2, 3000, 3)) ** 3).astype(np.int64)
    definition, call = ops.scatter_mean.definition, [src, index, out, 1, None]
    (one,), (seven,) = (
        kit.direct.run(definition, call, kit.Target.named("cpu", n)) for n in (1, 7)
    )
    assert np.array_equal(one, seven)
    exact = definition.reference(*call)
    np.testing.assert_allclose(one, exact, 0, 2 * np.finfo(dtype).eps * np.abs(exact).max())


@pytest.mark.parametrize("tail", [(), (3,)])
def test_the_mean_of_a_large_group_does_not_drift(tail):
    sizes = [300_000, 0, 127, 128, 129, 256]
    index = np.random.default_rng(0).permutation(np.repeat(np.arange(6), sizes))
    means = ops.scatter_mean(np.full((len(index), *tail), 0.1, np.float32), index)
    np.testing.assert_allclose(means.T, np.broadcast_to(0.1 * np.sign(sizes), means.T.shape), 3e-6)


def test_nan_is_quantised_to_zero_and_leaves_the_scale_alone():
    x, ids = np.float32([[np.nan, 1, -127], [np.inf, 1, 2]]), np.zeros((2, 1), np.int32)
    call = {"x": x, "expert_idx": ids, "expert_num": 1, "quant_mode": 1}
    rows, _, _, scales = ops.moe_init_routing(**call)
    assert (rows.tolist(), scales.tolist()) == ([[0, 1, -127], [0, 0, 0]], [1, np.inf])
    compare(ops.moe_init_routing, call)


@pytest.mark.parametrize(("targets", "bad"), [(5, -1), (1, -1), (5, 5)])
def test_counting_names_the_bad_index(targets, bad):
    with pytest.raises(ValueError, match=f"index {bad} is out of range"):
        ops.scatter_count(np.zeros(targets), np.array([0, bad]), 0)
