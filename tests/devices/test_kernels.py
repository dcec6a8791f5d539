import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
import torch
from devices import models
from devices.checks import OnGpu, assert_close
from native import module_of, weights

import anyshape
from anyshape.backends.triton.codegen import routines_of
from anyshape.backends.triton.cuda_backend import CudaBackend
from anyshape.compiler import Options, compile_module
from anyshape.frontends.onnx import OnnxSource
from anyshape.loops.functions import FUNCTIONS
from anyshape.primitives import interpret
from anyshape.primitives.matmul import MatMul

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]
FOLDER = Path(__file__).parents[1] / "frontends/cases"
CORNERS = ["boosted_binary_base_value", "loop_repeats_each_row_by_its_count"]
CASES = [*sorted(FOLDER.glob("*.json")), *(FOLDER / f"corners/{name}.json" for name in CORNERS)]
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 1e-3, 20, -100, np.inf, -np.inf, np.nan]


def check_model(model, feeds, tolerance=None):
    compiled, module = anyshape.compile(model, target="cuda"), OnnxSource(model).to_module()
    for feed in feeds:
        expected = interpret(module, [feed[name] for name in module.input_names])
        for got, want in zip(compiled(feed).values(), expected, strict=True):
            assert_close(got, want, tolerance)
    assert compiled.stats.compilations == 1
    assert not compiled.stats.fallbacks


@pytest.mark.parametrize("dtype", FLOATS)
def test_encoder(gpu, dtype):
    sizes = [(1, 1), (2, 37)] + [(3, 129), (26, 500)] * gpu.is_real
    tolerance = {np.float32: None, np.float16: 1.5e-2}.get(dtype, 1.2e-1)
    check_model(models.encoder(dtype), [models.encoder_feed(*each) for each in sizes], tolerance)


def test_half_precision_multiplies_float16(gpu):
    def build(b, x):
        q = b.matmul(x, weights(b, 64, 64))
        return b.matmul(b.softmax(b.mul(b.matmul(q, b.moveaxis(q, 1, 2)), 0.05), [2]), q)

    module, backend = module_of(build, ("batch", "n", 64)), CudaBackend("cuda:sm_90")
    graph = compile_module(module, backend, Options(precision="half"), until="half-matmuls").graph
    matmuls = [node for node in graph.nodes if isinstance(node.op, MatMul)]
    assert [x.dtype for node in matmuls for x in node.operands] == [np.float16] * 6

    feed, model = models.encoder_feed(2, 37), models.encoder(np.float32)
    got, want = anyshape.compile(model, target="cuda", precision="half"), anyshape.compile(model)
    for pair in zip(got(feed).values(), want(feed).values(), strict=True):
        assert_close(*pair, 1.5e-2)
    with pytest.raises(anyshape.ModelError, match="'int8' is only for CPUs"):
        anyshape.compile(model, target="cuda", precision="int8")


def test_glue(gpu):
    sizes = [(1, 1, 1), (1, 17, 0), (2, 5, 3)] + [(16, 1021, 515)] * gpu.is_real
    check_model(models.glue(), [models.glue_feed(*each) for each in sizes])


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_convolutions(gpu, dtype):
    sizes = [(1, 3, 4), (2, 13, 9)] + [(8, 224, 225)] * gpu.is_real
    check_model(models.convolutions(dtype), [models.image_feed(*each, dtype) for each in sizes])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(gpu, path):
    def tensor(spec):
        return np.array(spec["data"], spec["dtype"]).reshape(spec["shape"])

    case = json.loads(path.read_text(encoding="utf-8"))
    model = anyshape.compile(onnx.parser.parse_model(case["model"]), target="cuda")
    for call in case["calls"]:
        feed = {name: tensor(spec) for name, spec in call["inputs"].items()}
        if "refused" in call:
            with pytest.raises(anyshape.InputError, match=call["refused"]):
                model(feed)
            continue
        for got, spec in zip(model(feed).values(), call["outputs"], strict=True):
            assert_close(got, tensor(spec), 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.int64, np.uint32, np.bool_])
def test_every_scalar_function(gpu, dtype):
    dtype = np.dtype(dtype)
    names = [name for name, f in FUNCTIONS.items() if f.takes(dtype) and name != "select"]
    graph = OnGpu(
        lambda b, x, y: [b.apply(name, *(x, y)[: FUNCTIONS[name].arity]) for name in names],
        *[(dtype, "n")] * 2,
    )
    numbers = np.array(SPECIAL if dtype.kind == "f" else [0, 1, -1, 2, 7, -9, 100]).astype(dtype)
    divisors = numbers[1:] if dtype.kind in "iu" else numbers
    graph.check([grid.ravel() for grid in np.meshgrid(numbers, divisors)])


def test_linear_quantization(gpu):
    def build(b, x):
        both = [b.quantize(x, zero, np.dtype(t)) for zero, t in ((3, np.uint8), (-7, np.int8))]
        return [*both, *(b.dequantize(q, 5, b.constant(0.3, np.float32)) for q in both)]

    OnGpu(build, ("n",)).check([np.float32([*SPECIAL, 0.5, 1.5, -2.5, 133.5, 252.5, -121.5])], 0)


def test_conversions(gpu):
    types = list(map(np.dtype, [*FLOATS, np.float64, np.int8, np.uint8, np.int32, np.uint64, bool]))
    graph = OnGpu(
        lambda b, x, i: [b.cast(y, dtype) for y in (x, i) for dtype in types],
        ("n",),
        (np.int64, "m"),
    )
    graph.check([np.float32([*SPECIAL, 3e9, -3e9, 1.00390625]), np.array([0, -1, 300, 2**40])], 0)


@pytest.mark.parametrize("kind", ["sum", "prod", "max", "min"])
def test_reductions(gpu, kind):
    graph = OnGpu(lambda b, x: [b.reduce(kind, x, axes) for axes in ([0], [1], [0, 1])], ("m", "n"))
    for m, n in [(0, 3), (1, 1), (3, 65), (2, 1100)][: 3 if kind == "prod" else 4]:
        x = graph.inputs(m=m, n=n)[0] / 8 + (kind == "prod")
        x[-1:, -1] = np.nan if n == 65 else 1
        graph.check([x], 1e-4)


def test_a_transpose_takes_square_blocks(gpu):
    graph = OnGpu(lambda b, x: b.apply("neg", b.transpose(x, (0, 2, 1))), (2, "m", "n"))
    graph.check(m=33, n=70)


def test_running_totals_and_sorting(gpu):
    def build(b, x):
        totals = [b.cumulative(kind, x, axis) for kind in ("sum", "max") for axis in (0, 1)]
        return [*totals, b.argsort(x, 1), b.argsort(x, 0, 2, descending=True)]

    graph = OnGpu(build, (np.int32, "m", "n"))
    graph.check(m=35, n=3)
    graph.check(m=2, n=70)
    assert {"scan", "in_order", "sort"} <= graph.routines


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
@pytest.mark.parametrize("combine", ["add", "max", "min", "mul", None])
def test_scatter(gpu, dtype, combine):
    def build(b, x, updates, rows):
        return b.scatter(x, [b.unsqueeze(rows, [1]), b.iota(3, 1, 2)], updates, combine)

    graph = OnGpu(build, (dtype, "m", 3), (dtype, "n", 3), (np.int64, "n"))
    x, updates, _ = graph.inputs(m=5, n=4)
    if dtype != np.int8:
        x[1, 0], updates[0, 1] = -np.nan, np.nan
    graph.check([x, updates, np.array([1, 3, -1, 1 if combine else 0])])
    with pytest.raises(anyshape.InputError, match="index -6 is out of range for an axis of size 5"):
        graph.executable.run([x, updates, np.array([1, -6, 0, 2])])


@pytest.mark.parametrize("dtype", [*FLOATS, np.float64])
def test_matmuls_in_blocks_of_every_size(gpu, dtype):
    def build(b, x, y, bias):
        return b.apply("max", b.add(b.matmul(x, y), bias), 0)

    graph = OnGpu(build, (dtype, "b", "m", "k"), (dtype, "b", "k", "n"), (dtype, "n"))
    sizes = [(1, 1, 1, 2), (2, 33, 0, 5), (1, 17, 131, 33), (1, 40, 9, 7), (2, 130, 72, 136)]
    for b, m, k, n in sizes + [(3, 1100, 200, 1304), (2, 300, 101, 500)] * gpu.is_real:
        arrays = [np.rint(x.astype(float)).astype(dtype) for x in graph.inputs(b=b, m=m, k=k, n=n)]
        graph.check(arrays)


def test_float32_matmuls_keep_all_their_bits(gpu):
    graph = OnGpu(lambda b, x, y: b.matmul(x, y), ("m", 64), (64, 64))
    graph.check([graph.inputs(m=64)[0], np.eye(64, dtype=np.float32)], tolerance=0)


def _guarded(b, scores):
    weights = b.softmax(scores, [2])
    return b.where(b.apply("ne", weights, weights), 0, weights)


def _shifted_safely(b, scores):
    peak = b.reduce("max_number", scores, [2])
    weights = b.apply("exp", b.sub(scores, b.where(b.apply("lt", -np.inf, peak), peak, 0)))
    return b.div(weights, b.add(b.reduce("sum", weights, [2]), 1e-9))


def _blanked(b, scores):
    is_seen = b.reduce("max", b.apply("ne", scores, -np.inf), [2])
    return b.where(is_seen, b.softmax(scores, [2]), 0)


def _without_exponentials(b, scores):
    weights = b.apply("max", scores, 0.5)
    return b.div(weights, b.reduce("sum", weights, [2]))


WEIGHINGS = {  # with the products in the kernel: two for one pass over the keys
    "softmax": (lambda b, scores: b.softmax(scores, [2]), 2),
    "guarded": (_guarded, 2),
    "shifted safely": (_shifted_safely, 2),
    "blanked": (_blanked, 2),
    "without exponentials": (_without_exponentials, 3),
}


@pytest.mark.parametrize("name", WEIGHINGS)
@pytest.mark.parametrize(("dtype", "depth"), [(np.float32, 20), (np.float16, "d")])
def test_attention(gpu, name, dtype, depth):
    weigh, products = WEIGHINGS[name]

    def build(b, q, k, v, bias):
        scores = b.add(b.cast(b.matmul(q, b.mul(k, 0.125)), bias.dtype), bias)
        return b.matmul(b.cast(weigh(b, scores), q.dtype), v)

    specs = (dtype, 2, "m", depth), (dtype, 2, depth, "n"), (dtype, 2, "n", 24), ("m", "n")
    graph = OnGpu(build, *specs)
    *_, (routine,) = routines_for_hopper(graph.module)  # the others find the masked keys
    assert routine.source.count("tl.dot") == products
    for m, n, d in [(1, 1, 1), (3, 0, 5), (67, 70, 130)]:
        *tensors, bias = graph.inputs(m=m, n=n, d=d)
        bias[1:2], bias[2:3, :64] = -np.inf, -np.inf  # a whole row, and a whole block
        graph.check([*tensors, bias])


def test_attention_in_passes_over_fewer_keys_than_a_block(gpu):
    def build(b, q, k, v):
        return b.matmul(_without_exponentials(b, b.matmul(q, k)), v)

    OnGpu(build, (2, "m", 4), (2, 4, 5), (2, 5, 3)).check(m=7)


def routines_for_hopper(module):
    backend = CudaBackend("cuda:sm_90")
    return routines_of(compile_module(module, backend, until="host"), backend.device)


def test_indices_are_64_bits_unless_their_range_is_known():
    def source(*shape):
        return routines_for_hopper(module_of(lambda b, x: b.apply("neg", x), shape))[0][0].source

    assert "int64" not in source(1 << 15, 1 << 15)
    assert "int64" in source(1 << 16, 1 << 15)
    assert "int64" in source("n", 3)


@pytest.mark.gpu
def test_a_tensor_of_more_elements_than_int32_counts(real_gpu):
    text = "g (uint8[n, 3] x) => (uint8[n, 3] y) { y = BitwiseNot(x) }"
    x = torch.zeros((2**31 // 3 + 1000, 3), dtype=torch.uint8, device="cuda")
    x[-1] = 7
    y = anyshape.compile(models.parsed(text), target="cuda")(x)["y"]
    assert torch.equal(y, ~x)


def test_long_sums_and_running_totals_do_not_drift(gpu):
    """Each 32 rows add less than half a unit in the last place to the first."""

    def build(b, x):
        return b.reduce("sum", x, [0]), b.cumulative("sum", x, 0)

    x = np.full((32 * 300, 2), 2.0**-30, np.float32)
    x[:32] = 2.0**-5
    OnGpu(build, ("n", "m")).check([x], tolerance=1e-6)
