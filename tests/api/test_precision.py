"""The option `precision`, by every way in."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from cli import commands
from huggingface_hub import hf_hub_download
from native import Native, launched, weights
from tokenizers import Tokenizer

import anyshape
from anyshape.loops import MatmulKernel
from anyshape.loops.row_kernels import QuantizeKernel
from anyshape.moe import MoELayer
from anyshape.target import host_target

# A result must lie between these, or the option has been dropped on the way.
ERRORS = {"half": (1e-5, 2e-3), "int8": (2e-3, 0.04), "int4": (0.04, 0.2)}
RNG = np.random.default_rng(0)
X = RNG.standard_normal((9, 96), np.float32)


def error(got, want):
    got, want = (np.asarray(torch.as_tensor(x).double()) for x in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def assert_rounded(got, want, precision):
    low, high = ERRORS[precision]
    assert low < error(got, want) < high


def two_layers(gain=1):
    """`gain` makes the second layer's result a small difference of large numbers."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
        layers (float[n, 96] x) => (float[n, 96] y) {
            [first] h = MatMul(x, w)
            [bend] bent = Tanh(h)
            [shift] shifted = Add(bent, offset)
            [second] y = MatMul(shifted, v)
        }""")
    w, v = np.random.default_rng(1).standard_normal((2, 96, 96), np.float32) / 10
    arrays = {"w": w, "v": v - v.mean(0), "offset": np.array(gain - 1, np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in arrays.items())
    return model


@pytest.fixture
def path(tmp_path):
    onnx.save(two_layers(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("precision", ERRORS)
def test_a_file_the_cache_and_a_saved_model_keep_precisions_apart(path, precision):
    exact, model = anyshape.compile(path)(X)["y"], anyshape.compile(path, precision=precision)
    assert_rounded(y := model(X)["y"], exact, precision)
    model.save(saved := path.with_suffix(".anyshape"))
    options = anyshape.SessionOptions()
    options.precision = precision
    cached = anyshape.compile(path, precision=precision)
    assert cached.stats.origin == "cached"
    for each in (cached, anyshape.load(saved), anyshape.compile(saved)):
        np.testing.assert_array_equal(each(X)["y"], y)
    session = anyshape.InferenceSession(path, options)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], y)
    np.testing.assert_array_equal(anyshape.compile(path)(X)["y"], exact)
    if "avx2" in host_target().features:
        rebuilt = anyshape.load(saved, target="cpu:x86-64")
        assert rebuilt.stats.origin == "rebuilt"
        assert_rounded(rebuilt(X)["y"], exact, precision)


def test_refusals(path):
    module = torch.nn.Linear(2, 2)
    for attempt in (
        lambda: anyshape.compile(path, precision="fp16"),
        lambda: anyshape.compile(module, torch.ones(2), precision=8),
        lambda: anyshape.accelerate(module, precision=None),
        lambda: anyshape.Decoder(path, precision="q4"),
        lambda: MoELayer(8, 8, 2, 1, precision="INT8"),
    ):
        with pytest.raises(anyshape.ModelError, match="precision is one of 'full', 'half'"):
            attempt()
    anyshape.compile(path, precision="half").save(saved := path.with_suffix(".anyshape"))
    with pytest.raises(anyshape.Error, match="its precision is settled: 'half'"):
        anyshape.compile(saved, precision="int8")


WAYS = {
    "compile": lambda m, x, p: anyshape.compile(m, x, precision=p),
    "accelerate": lambda m, x, p: anyshape.accelerate(m, precision=p),
    "backend": lambda m, x, p: torch.compile(m, backend="anyshape", options={"precision": p}),
}


@pytest.mark.parametrize(("way", "precision"), list(zip(WAYS, ERRORS, strict=True)))
@torch.no_grad()
def test_a_module_follows_its_weights(way, precision, tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Linear(96, 128), torch.nn.GELU(), torch.nn.Linear(128, 64, bias=False)
    module, x = torch.nn.Sequential(*layers), torch.from_numpy(X)
    eager, compiled = torch.nn.Sequential(*layers), WAYS[way](module, x, precision)
    assert_rounded(compiled(x), eager(x), precision)
    layers[0].weight.mul_(-2)
    assert_rounded(compiled(x[:4]), eager(x[:4]), precision)
    if way == "compile":
        compiled.save(tmp_path / "saved")
        (y,) = anyshape.load(tmp_path / "saved")(X).values()
        assert_rounded(y, eager(x), precision)


@torch.no_grad()
def test_a_bfloat16_model_loses_nothing_to_the_cpus_own_instructions():
    features = host_target().features
    if "avx512bf16" not in features or "amx-bf16" in features:
        pytest.skip("this CPU multiplies int16 instead")
    bfloat16 = np.dtype(pytest.importorskip("ml_dtypes").bfloat16)

    def build(b, x):
        return b.matmul(x, weights(b, 301, 270, dtype=bfloat16), widens=True)

    native = Native(build, (bfloat16, "n", 301), precision="half")
    assert [k.dot.instruction for k in launched(native.program, MatmulKernel)] == ["vdpbf16ps"]
    for rows in (1, 7, 100):
        native.check(n=rows)


@pytest.mark.parametrize("precision", ERRORS)
@torch.no_grad()
def test_experts_are_rounded_and_their_router_is_not(precision):
    torch.manual_seed(0)
    layer, x = MoELayer(64, 48, 64, 1), torch.randn(500, 64)
    for weight in layer.parameters():
        weight.normal_(std=0.1)
    rounded = MoELayer.from_state_dict(layer.state_dict(), 1, precision=precision)
    got, want = rounded(x), layer(x)
    assert_rounded(got, want, precision)
    # Another expert's result would be off by more than its own size.
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 0.5


def test_only_tables_of_embeddings_are_rounded():
    table, angles = RNG.standard_normal((2, 1100, 64), np.float32)

    def build(b, tokens):
        rows = b.gather(b.constant(table), tokens)
        return rows, b.gather(b.constant(angles), tokens), b.matmul(rows, weights(b, 64, 64))

    tokens = np.array([0, 5, -1])
    rows, plain, _ = Native(build, (np.int64, "n"), precision="int8").run([tokens])
    assert_rounded(rows, table[tokens], "int8")
    np.testing.assert_array_equal(plain, angles[tokens])


def test_tied_embeddings_and_a_shared_operand_are_rounded_once():
    def build(b, tokens):
        table = weights(b, 1100, 320)
        rows = b.gather(table, tokens)
        hidden = b.mul(*(b.matmul(rows, weights(b, 320, 320)) for _ in range(2)))
        return b.matmul(hidden, b.transpose(table, (1, 0)))

    program = Native(build, (np.int64, "n"), precision="int8").program
    assert len(launched(program, QuantizeKernel)) == 3  # and one of them rotates the rows back
    assert sum(program.layout.persistent.values()) < 1.2 * (1100 + 2 * 320) * 320


def test_check_names_the_layer_that_causes_the_error(tmp_path):
    onnx.save(two_layers(gain=30), tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", x=X)

    line = f"check {tmp_path / 'model.onnx'} -i {tmp_path / 'x.npz'} --precision int8"
    assert "not within 0.06" in commands.invoke(line, status=1).stdout
    report = commands.report(line, status=1)
    exact, rounded = (
        anyshape.compile(two_layers(30), precision=p)(X)["y"] for p in ("full", "int8")
    )
    assert report["errors"]["y"] == pytest.approx(error(rounded, exact))
    worst, other = report["layers"]
    assert "'second'" in worst["nodes"][0] and "'first'" in other["nodes"][0]
    assert worst["share"] > 0.9


def test_embeddings_of_real_sentences():
    repo = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(
        [
            "The train to the coast leaves at a quarter past nine.",
            "How long should dough rise before it is baked?",
            "Nobody had fed the cat.",
            "A compiler turns a program into instructions that a machine can run, and tries to "
            "make them few, cheap and independent of each other.",
        ]
    )
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {name: np.array([getattr(x, own) for x in encoded]) for name, own in fields.items()}
    path = hf_hub_download(repo, "onnx/model.onnx")
    (got,) = anyshape.compile(path, precision="int8")(feed).values()
    (want,) = onnxruntime.InferenceSession(path).run(None, feed)
    got, want = ((y * feed["attention_mask"][..., None]).sum(1) for y in (got, want))
    cosines = (got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)
    assert cosines.min() > 0.999
