"""The GPU's kernels that do less work than the plain ones: each is right, and does less."""

import json

import numpy as np
import onnx.parser
import pytest
from devices.checks import OnGpu, assert_close
from native import module_of

import anyshape
from anyshape.backends.triton import cubins, sort
from anyshape.backends.triton.codegen import routines_of
from anyshape.backends.triton.cuda_backend import CudaBackend
from anyshape.compiler import compile_module
from anyshape.frontends.onnx import OnnxSource
from anyshape.primitives import interpret

HOPPER = CudaBackend("cuda:sm_90")
_RNG = np.random.default_rng(0)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]> {text}')


def routines(module):
    program = compile_module(module, HOPPER, until="host")
    return [routine for own in routines_of(program, HOPPER.device) for routine in own]


@pytest.fixture
def ptx_of(triton, tmp_path, monkeypatch):
    from anyshape.backends.triton import worker

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(worker, "launch_of", lambda kernel, _: kernel.asm["ptx"])

    def compiled(routine):
        (source := tmp_path / f"routine{abs(hash(routine.source))}.py").write_text(routine.source)
        return worker.compile_job(source, json.loads(cubins._job(routine, HOPPER.device)))[1]

    return compiled


@pytest.fixture
def counted(triton, monkeypatch):
    """Lists the launches in the interpreter: the name of each, and the elements that it loads."""
    from devices import interpreter

    launches, plain = [], interpreter.launch

    def launch(source, name, *rest):
        launches.append([name, 0])

        def trace(program, verb, addresses, lanes):
            launches[-1][1] += addresses.size * (verb == "load")

        plain(source, name, *rest, trace)

    monkeypatch.setattr(interpreter, "launch", launch)
    return launches


def causal(kind):
    return parsed(f"""
        g ({kind}[b, 2, m, 16] q, {kind}[b, 1, n, 16] k, {kind}[b, 1, n, 16] v) => (y) {{
            y = Attention<is_causal = 1>(q, k, v)
        }}
    """)


def attend(compiled, model, queries, keys, dtype, spoil=None):
    shapes = {"q": (1, 2, queries, 16), "k": (1, 1, keys, 16), "v": (1, 1, keys, 16)}
    feed = {name: _RNG.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    if spoil:
        feed[spoil[0]][0, 0, spoil[1], 3] = spoil[2]
    with np.errstate(invalid="ignore"):
        (expected,) = interpret(OnnxSource(model).to_module(), list(feed.values()))
    assert_close(compiled(**feed)["y"], expected)


@pytest.mark.parametrize(
    ("queries", "keys", "spoil"),
    [
        (260, 300, None),
        (300, 259, None),
        (257, 0, None),
        (256, 256, ("v", 250, np.inf)),
        (256, 256, ("k", 250, np.nan)),
    ],
)
def test_causal_attention_hides_no_nan(gpu, queries, keys, spoil):
    model = causal("float16")
    attend(anyshape.compile(model, target="cuda"), model, queries, keys, np.float16, spoil)


@pytest.mark.parametrize(
    ("kind", "dtype", "block"), [("float", np.float32, 32), ("float16", np.float16, 64)]
)
def test_causal_attention_skips_the_masked_blocks(stand_in, counted, kind, dtype, block):
    model = causal(kind)
    compiled = anyshape.compile(model, target="cuda")
    attend(compiled, model, 256, 256, dtype)
    blocks, (name, loaded) = 256 // block, counted[-1]
    # Two heads load a block of keys, of values and at most of queries for each visible pair.
    visible = 2 * block * 16 * blocks * (blocks + 1) // 2
    assert name == "attention" and 2 * visible < loaded < 2 * visible + 2 * 256 * 18
    counted.clear()
    attend(compiled, model, 1, 70, dtype)
    assert [name for name, _ in counted] == ["attention"]


def test_causal_attention_compiles(ptx_of):
    *checks, attention = routines(OnnxSource(causal("float16")).to_module())
    assert "wgmma" in ptx_of(attention) and all(map(ptx_of, checks))


def test_a_mask_that_is_an_input_may_hide_any_keys(gpu):
    model = parsed("""
        g (float[b, 2, m, 16] q, float[c, 2, n, 16] k, float[c, 2, n, 16] v, bool[d, 1, p, n] seen)
        => (y) { y = Attention(q, k, v, seen) }
    """)
    feed = {name: _RNG.standard_normal((1, 2, 256, 16), np.float32) for name in "qkv"}
    seen = np.arange(256) < _RNG.integers(1, 9, (256, 1)) + np.arange(256)[:, None] // 64 * 40
    seen[70, 200] = True
    compiled = anyshape.compile(model, target="cuda")
    for mask in (seen, seen[:1]):
        feed["seen"] = mask[None, None]
        (expected,) = anyshape.compile(model)(**feed).values()
        assert_close(compiled(**feed)["y"], expected)


BYTES = {
    "integer": """g (uint8[m, k] x, int8[k, n] w, uint8 zx, int8 zw) => (y) {
        y = MatMulInteger(x, w, zx, zw) }""",
    "convolution": """g (uint8[m, 5, k, n] x, uint8 zx, uint8[6, 5, 3, 3] w) => (y) {
        y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, zx) }""",
    "dequantized": """g (int8[m, 48] x, uint8[48, 20] w, int8 zx, uint8[20] zw) => (y)
        <float s = {0.125}> {
        twenty = Constant<value_ints = [20]>()
        scales = Expand(s, twenty)
        a = DequantizeLinear(x, s, zx)
        b = DequantizeLinear<axis = 1>(w, scales, zw)
        y = MatMul(a, b) }""",
}


def byte_model(name, has_weights):
    """Returns the model, and a function that makes its inputs."""
    model = parsed(BYTES[name])

    def array(given, sizes):
        kind = given.type.tensor_type
        shape = [sizes.get(axis.dim_param, axis.dim_value) for axis in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        return np.asarray(_RNG.integers(0, 256, shape)).astype(dtype)

    fixed = {"k": 37, "n": 9} if has_weights and name == "integer" else {}
    for given in [x for x in model.graph.input if has_weights and x.name in ("w", "zw")]:
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(array(given, fixed), given.name)
        )
        model.graph.input.remove(given)
    return model, lambda **sizes: {x.name: array(x, sizes | fixed) for x in model.graph.input}


@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("name", BYTES)
def test_products_of_bytes_are_exact(gpu, name, has_weights):
    model, make_feed = byte_model(name, has_weights)
    compiled, module = anyshape.compile(model, target="cuda"), OnnxSource(model).to_module()
    assert any("out_dtype=tl.int32" in routine.source for routine in routines(module))
    for m, k, n in [(1, 3, 2), (3, 16, 16), (2, 13, 5)] + [(70, 300, 33)] * (name != "convolution"):
        feed = make_feed(m=m, k=k, n=n)
        (expected,) = interpret(module, list(feed.values()))
        assert_close(compiled(**feed)["y"], expected, tolerance=0)


def test_products_of_bytes_use_the_tensor_cores(ptx_of):
    module = OnnxSource(byte_model("integer", False)[0]).to_module()
    matmuls = [routine for routine in routines(module) if routine.name == "matmul"]
    assert matmuls and all(".s32.s8.s8" in ptx_of(routine) for routine in matmuls)


def sorts(b, x, count):
    return b.argsort(x, 1), b.argsort(x, 1, b.item(count), descending=True)


def test_long_rows_are_merged(gpu):
    graph = OnGpu(sorts, (np.int32, "m", "n"), (np.int64,))
    for m, n, count in [(2, 1030, 7), (1, 1024, 0)] + [(3, 1_100_000, 40_000)] * gpu.is_real:
        graph.check([_RNG.integers(-99, 99, (m, n), np.int32), np.array(count)])
    assert "merge" in graph.routines


def test_a_long_weight_is_sorted_in_init(gpu):
    table = _RNG.standard_normal(1030, np.float32)
    graph = OnGpu(lambda b, x: b.add(x, b.argsort(b.constant(table), 0)), (np.int64, 1030))
    graph.check()
    assert "merge" in graph.routines


def test_every_pass_of_a_merge_sort(stand_in, monkeypatch):
    """Short runs and two ways, so that the last pass has several groups of runs to merge."""
    monkeypatch.setattr(sort, "_WAYS", 2)
    monkeypatch.setattr(sort, "_SIDE", 2)
    for module in ("backends.triton.sort", "loops.kernels"):
        monkeypatch.setattr(f"anyshape.{module}.SORTED_RUN", 2)
    graph = OnGpu(sorts, (np.float32, "m", "n"), (np.int64,))
    for m, n, count in [(2, 3, 3), (1, 8, 3), (1, 17, 2), (1, 37, 9)]:
        x = _RNG.choice(np.float32([np.nan, -1, 0, 2, 3, np.inf]), (m, n))
        graph.check([x, np.array(count)])


def test_the_work_of_top_k_grows_with_the_row(stand_in, counted):
    graph, loads = OnGpu(lambda b, x: b.argsort(x, 0, 5), ("n",)), []
    for n in (2048, 4096):
        counted.clear()
        graph.check(n=n)
        loads.append(sum(loaded for _, loaded in counted))
    assert loads[1] < 2.2 * loads[0]


def test_a_merge_compiles(ptx_of):
    found = routines(module_of(sorts, (np.float32, "m", "n"), (np.int64,)))
    first, *_, last = [routine for routine in found if routine.name == "merge"]
    assert all("ld.global" in ptx_of(routine) for routine in (found[0], first, last))
