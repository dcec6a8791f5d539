import itertools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from devices.checks import assert_close, call_operator, check_operator

import anyshape
from anyshape import kit, ops
from anyshape.kit.registration import Registered
from anyshape.moe import MoELayer

VECTORS = [
    case
    for path in sorted(Path(__file__).parents[1].glob("ops/vectors/*.json"))
    for case in json.loads(path.read_text())
]
FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]


def array(spec):
    return np.array(spec["data"]).astype(spec["dtype"]).reshape(spec["shape"])


@pytest.mark.parametrize("name", sorted({case["op"] for case in VECTORS}))
def test_vectors(gpu, name):
    for case in (case for case in VECTORS if case["op"] == name):
        arguments = {key: array(spec) for key, spec in case["inputs"].items()} | case["attrs"]
        if "refused" in case:
            with pytest.raises(ValueError, match=case["refused"]):
                call_operator(gpu, getattr(ops, name), **arguments)
            continue
        results = call_operator(gpu, getattr(ops, name), **arguments)
        for got, spec in zip(results, case["outputs"], strict=True):
            assert got.shape == tuple(spec["shape"]), case["name"]
            rows, tolerance = slice(spec["valid_rows"]), 0 if "routing" in name else 1e-5
            assert_close(got[rows], array(spec)[rows], tolerance, case["name"])


@pytest.mark.parametrize(
    "name",
    "moe_gating_top_k grouped_matmul moe_unpermute scatter_mean scatter_mean_grad "
    "scatter_count".split(),
)
def test_examples(gpu, name):
    operator, random = getattr(ops, name), np.random.default_rng(0)
    for size in (0, 1, 16, 33, *([64, 257, 4099] if gpu.is_real else [])):
        for example in operator.definition.examples(random, size):
            check_operator(gpu, operator, **example)


QUANTISATIONS = [(-1, None), (-1, "tokens"), (0, "one"), (1, None), (1, "row"), (1, "experts")]
ORDERS = [(0, 0, 0, []), (0, 1, 2, [2, 6]), (0, 0, 1, [0, 1]), (0, 1, None, []), (1, 0, 1, [])]


@pytest.mark.parametrize(
    ("seed", "modes"), list(enumerate(itertools.product(QUANTISATIONS, ORDERS)))[::2]
)
def test_routing_is_exact_in_every_mode(gpu, seed, modes):
    (quant_mode, scaled), (drops, row_idx_type, counts, span) = modes
    rng, (start, end) = np.random.default_rng(seed), span or (0, 7)
    # The fourth has too many assignments for a single launch.
    sizes = [(3, 2064, 3), (5, 0, 2), (4, 3, 0), (2, 5, 520) if seed % 4 else (9, 7, 2)]
    for tokens, hidden, k in sizes + [(4500, 4112, 3), (700, 33, 8)] * gpu.is_real:
        shapes = {
            "tokens": [tokens],
            "one": [1],
            "row": [1, hidden],
            "experts": [end - start, hidden],
        }
        x = rng.standard_normal((tokens, hidden)) * rng.integers(0, 90, (tokens, 1))
        check_operator(
            gpu,
            ops.moe_init_routing,
            tolerance=0,
            x=x.astype(FLOATS[seed % 3]),
            expert_idx=rng.integers(-1, 8, (tokens, k)).astype([np.int32, np.int64][seed // 2 % 2]),
            scale=rng.standard_normal(shapes[scaled], np.float32) if scaled else None,
            offset=np.float32([3.5]),
            active_num=int(rng.integers(-1, tokens * k + 2)),
            expert_capacity=int(rng.integers(1, tokens + 1)),
            expert_num=7,
            drop_pad_mode=drops,
            expert_tokens_num_type=counts or 0,
            expert_tokens_num_flag=counts is not None,
            quant_mode=quant_mode,
            active_expert_range=span,
            row_idx_type=row_idx_type,
        )


@pytest.mark.parametrize(("quant_mode", "scale"), [(0, np.float32([2])), (1, None)])
def test_routing_quantises_nan_to_zero(gpu, quant_mode, scale):
    x, ids = np.float32([[np.nan, 1, -2], [np.inf, 1, -np.inf]]), np.zeros((2, 1), np.int32)
    modes = {"scale": scale, "offset": scale, "quant_mode": quant_mode, "expert_num": 1}
    check_operator(gpu, ops.moe_init_routing, tolerance=0, x=x, expert_idx=ids, **modes)


def test_routing_among_many_experts(gpu):
    rng = np.random.default_rng(0)
    for tokens in (2, 8192 if gpu.is_real else 0):
        x, ids = np.ones((tokens, 16), np.int8), rng.integers(0, 300, (tokens, 8), np.int32)
        counted = {"expert_tokens_num_flag": True, "expert_tokens_num_type": 2, "quant_mode": -1}
        check_operator(gpu, ops.moe_init_routing, x=x, expert_idx=ids, expert_num=300, **counted)


@pytest.mark.parametrize("dtype", [*FLOATS, np.float64])
def test_scatter_mean_where_one_target_has_most_sources(gpu, dtype):
    rng = np.random.default_rng(0)
    index = (9 * rng.random(150) ** 6).astype(np.int64)
    for tail in (9, 40, 131):
        src, out = (rng.standard_normal((n, tail)).astype(dtype) for n in (150, 11))
        check_operator(gpu, ops.scatter_mean, src=src, index=index, out=out)


@pytest.mark.parametrize("dtype", FLOATS)
def test_grouped_matmul_over_tall_groups(gpu, dtype):
    rng = np.random.default_rng(0)
    for inner, columns in ((72, 136), (9, 5)):
        x, weight = (
            rng.integers(-2, 3, shape).astype(dtype)
            for shape in ((200, inner), (3, inner, columns))
        )
        ends = np.array([135, 135, 200])
        check_operator(gpu, ops.grouped_matmul, tolerance=0, x=x, weight=weight, group_list=ends)


def test_a_bad_group_list_is_reported_by_its_own_call(gpu):
    call = {"x": np.ones((4, 3), np.float32), "weight": np.ones((2, 3, 5), np.float32)}
    with pytest.raises(anyshape.InputError, match="a group -2 rows"):
        call_operator(gpu, ops.grouped_matmul, **call, group_list=np.array([3, 1]))
    check_operator(gpu, ops.grouped_matmul, **call, group_list=np.array([1, 4]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_moe_layer_never_waits_for_the_gpu(gpu, dtype):
    torch.manual_seed(0)
    options = (
        {"shared_intermediate_size": 8}
        if dtype == torch.float32
        else {"active_expert_range": (1, 4)}
    )
    layer = MoELayer(24, 16, 4, 2, dtype=dtype, **options)
    for weight in layer.parameters():
        weight.normal_(0, 0.25)
    inputs = [torch.randn(shape, dtype=dtype) for shape in [(1, 3, 24)] * 3 + [(0, 24)]]
    expected = [layer._runner()(layer._tokens(x)).view(x.shape).to(dtype) for x in inputs]
    layer.to(gpu.device)(inputs[0].to(gpu.device))  # compiles and loads
    first = 0 if gpu.is_real else len(gpu.driver.calls)
    results = [layer(x.to(gpu.device)) for x in inputs]
    if not gpu.is_real:
        calls = gpu.driver.calls[first:]
        assert "cuGraphLaunch" in calls
        assert not [name for name in calls if "Synchronize" in name or "Memcpy" in name]
    for got, want in zip(results, expected, strict=True):
        assert_close(gpu.numpy(got), gpu.numpy(want))


def test_an_operator_with_only_a_cpu_kernel_says_so(gpu):
    class Negate(kit.Operator):
        name, inputs = "negate", (kit.Input("x"),)

        def reference(self, x):
            return -x

    with pytest.raises(anyshape.Error, match="negate has no body, so it runs only on the CPU"):
        Registered(Negate())(gpu.tensor(np.ones(3, np.float32)))


@pytest.mark.gpu
def test_the_dispatcher_and_autograd_reach_the_gpu_kernels(real_gpu):
    src, index = torch.randn(500, 48), torch.randint(0, 40, (500,))
    results = []
    for device in ("cpu", "cuda"):
        leaf = src.to(device).detach().requires_grad_()
        mean = torch.ops.anyshape.scatter_mean(leaf, index.to(device))
        mean.square().sum().backward()
        results.append([real_gpu.numpy(x) for x in (mean, leaf.grad)])
    for got, want in zip(*results, strict=True):
        assert_close(got, want)


def test_the_mean_of_a_large_group_does_not_drift(gpu):
    src, index = np.full((5000, 2), 0.1, np.float32), np.zeros(5000, np.int32)
    check_operator(gpu, ops.scatter_mean, tolerance=1e-7, src=src, index=index)
