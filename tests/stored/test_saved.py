"""`model.save` and `anyshape.load`."""

import errno
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import xxhash
from frontends.text_models import counting, parse
from stored.models import assert_is_layer, in_new_process, layer, overwrite, weight, with_weights
from systems import posix_only

import anyshape
from anyshape import InputError, ModelError
from anyshape.api import saved
from anyshape.api.model import provider_of
from anyshape.compiler import Options
from anyshape.target import TargetMachine, host_target, resolve_target

W = weight(40, 24)
LARGE = 2100  # a square of this side is mapped, and has two chunks


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.anyshape"


@pytest.fixture(params=["loaded", "rebuilt"])
def reopened(request, path, monkeypatch):
    """Saves and loads a model, as this release and as a later one."""

    def reopen(model):
        model.save(path)
        if request.param == "rebuilt":
            monkeypatch.setattr(saved, "fingerprint", lambda: "a later release")
        return anyshape.load(path)

    reopen.origin = request.param
    return reopen


def test_a_model_comes_back_whole(reopened):
    model = anyshape.compile(layer(W), shapes={"x": ["0~9", None]})
    loaded = reopened(model)
    assert loaded.stats.origin == reopened.origin
    assert loaded.stats.compilations == (reopened.origin == "rebuilt")
    for name in ("inputs", "outputs", "constraints"):
        assert getattr(loaded, name) == getattr(model, name)
    for rows in (0, 1, 9):
        assert_is_layer(loaded, W, rows)
    with pytest.raises(InputError, match=r"<= 9.* is 10 \(axis 0 of input 'x'\)"):
        assert_is_layer(loaded, W, 10)


def test_loading_needs_neither_the_original_nor_the_compiler(path, tmp_path):
    onnx.save(layer(W), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    anyshape.compile(tmp_path / "m.onnx").save(path)
    for name in ("m.onnx", "weights"):
        (tmp_path / name).unlink()
    found = in_new_process(f"anyshape.load({str(path)!r})", 40)
    assert (found["origin"], found["imported"]) == ("loaded", [])
    np.testing.assert_allclose(found["y"][0], np.maximum(W.sum(0), 0), atol=1e-4)


def test_variants_are_compiled_after_a_load_and_saved_again(reopened, tmp_path):
    text = "g (float[n] x, float[n] y, float[300] w) => (float[?] z, float[300] v) "
    proto = with_weights(text + "{ z = Add(x, y)  v = Neg(w) }", w=counting(300))
    loaded = reopened(anyshape.compile(proto))
    with pytest.warns(UserWarning, match="same name"):
        assert loaded([1.0, 2.0], [1.0])["z"].tolist() == [2, 3]
    assert loaded(x=[1.0], y=[1.0], w=-counting(300))["v"][7] == 7
    loaded.save(tmp_path / "again")
    again = anyshape.load(tmp_path / "again")
    assert again(x=[1.0], y=[1.0], w=counting(300) + 1)["v"][7] == -8
    assert again([1.0], [1.0])["v"][7] == -7
    assert again.stats.compilations == 0


def test_strict_is_saved(reopened):
    proto = parse("g (float[n] x, float[n] y) => (float[?] z) { z = Add(x, y) }")
    with pytest.raises(InputError, match="same name"):
        reopened(anyshape.compile(proto, strict=True))([1.0, 2.0], [1.0])


@pytest.mark.parametrize("was_called", [False, True])
def test_inputs_that_decide_an_axis(reopened, was_called):
    model = anyshape.compile(
        parse("""g (float[a, b] x, int64[1] axis) => (float[?] y)
        { y = ReduceSum<keepdims = 0>(x, axis) }""")
    )
    if was_called:
        model(counting(2, 3), [1])
    loaded = reopened(model)
    assert loaded(counting(2, 3), [1])["y"].tolist() == [3, 12]
    assert loaded(counting(2, 3), [0])["y"].tolist() == [3, 5, 7]
    assert loaded.stats.compilations == 2 - (was_called and reopened.origin == "loaded")


def test_fallbacks_are_rebuilt(reopened):
    proto = parse("g (float[n, 2, 2] x) => (float[n] y) { [volume] y = Det(x) }")
    loaded = reopened(anyshape.compile(proto))
    assert (loaded.stats.origin, loaded.stats.fallbacks) == ("rebuilt", ["volume"])
    np.testing.assert_allclose(loaded(counting(3, 2, 2))["y"], -2, rtol=1e-5)


def test_random_operators_need_no_rebuild_and_start_from_their_seeds(reopened):
    model = anyshape.compile(
        parse("""g (float[n] x) => (float[n] seeded, float[n] free)
        { seeded = RandomNormalLike<seed = 3.0>(x)  free = RandomUniformLike(x) }""")
    )
    first = model(counting(9))
    loaded = reopened(model)
    assert (loaded.stats.origin, loaded.stats.fallbacks) == (reopened.origin, [])
    again = loaded(counting(9))
    assert (again["seeded"] == first["seeded"]).all() and (again["free"] != first["free"]).any()
    assert (loaded(counting(9))["seeded"] != first["seeded"]).all()


def test_kit_operators_and_rules(reopened):
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20, "anyshape" : 1]>
        g (float[n, 2] x, int64[n] index) => (float[?, ?] y, int64[?, ?] found) {
            y = anyshape.scatter_mean<dim = 0>(x, index)
            found = NonZero(index)
        }""")
    rule = {"shape": {"inputs": [["s0"]], "outputs": [["1", "s0"]]}}
    proto.graph.node[1].attribute.append(
        onnx.helper.make_attribute("_inference_rule", json.dumps(rule))
    )
    model = anyshape.compile(proto)
    loaded = reopened(model)
    assert loaded.outputs == model.outputs and loaded.outputs[1].shape == (1, "n")
    assert loaded(counting(2, 2), [1, 1])["y"].tolist() == [[0, 0], [1, 2]]
    with pytest.raises(InputError):
        loaded(counting(2, 2), [1, 0])


def test_tensors_everywhere_in_a_graph(reopened, tmp_path):
    proto = parse("""g (bool c) => (float[300] y) {
        fixed = Constant<value = float[1] {0}>()
        chosen = If(c) <then_branch = t () => (float[300] r) { r = Cast<to = 1>(half) },
                        else_branch = e () => (float[300] r) { r = DequantizeLinear(nibbles, one) }>
        y = Sum(chosen, fixed, listed) }""", opset=21)  # fmt: skip
    numbers, tensor = counting(300) % 7, onnx.numpy_helper.from_array
    proto.graph.node[0].attribute[0].t.CopyFrom(tensor(numbers))
    then = proto.graph.node[1].attribute[0].g
    then.initializer.append(tensor(2 * numbers.astype(ml_dtypes.bfloat16), "half"))
    listed = onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [300], numbers.tolist())
    nibbles = tensor(numbers.astype(ml_dtypes.int4), "nibbles")
    proto.graph.initializer.extend([listed, nibbles, tensor(np.float32(1), "one")])
    outside = {"size_threshold": 0, "convert_attribute": True}
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, **outside)
    loaded = reopened(anyshape.compile(tmp_path / "m.onnx"))
    np.testing.assert_array_equal(loaded(True)["y"], 4 * numbers)
    np.testing.assert_array_equal(loaded(False)["y"], 3 * numbers)


def test_a_large_file_is_as_documented_and_may_be_saved_over(path):
    w = weight(LARGE, LARGE) / 40
    text = f"g (float[n, {LARGE}] x, float[1] k) => (float[?, ?] y) "
    proto = with_weights(text + "{ p = MatMul(x, w)  y = Max(p, k) }", w=w, k=np.float32([0]))
    anyshape.compile(proto).save(path)
    data = path.read_bytes()
    assert len(data) < 1.02 * w.nbytes
    chunks = (data[32 : 16 << 20], data[16 << 20 :])
    checksum = xxhash.xxh3_128_digest(b"".join(map(xxhash.xxh3_128_digest, chunks)))
    assert data[:32] == b"\x89ANYSHAPE\r\n\x1a\1\0\0\0" + checksum
    start, end = struct.unpack_from("<QQ", data, 32)
    ((offset, length),) = (x["span"] for x in json.loads(data[start:end])["weights"].values())
    assert (end, offset % 64, data[offset : offset + length]) == (len(data), 0, w.tobytes())

    live, x = anyshape.load(path), weight(1, LARGE)
    live.save(path)
    anyshape.compile(layer(W)).save(path)
    np.testing.assert_allclose(live(x=x, k=[-1e9])["y"], x @ w, atol=2e-4)  # compiled just now
    assert_is_layer(anyshape.load(path), W)
    del live
    assert list(path.parent.iterdir()) == [path]

    path.write_bytes(data)
    live = anyshape.load(path)
    overwrite(path, data[:17_000_000] + b"?!" + data[17_000_002:])
    with pytest.raises(ModelError, match="has changed"):
        live(x=x, k=[0.0])
    with pytest.raises(ModelError, match="checksum"):
        anyshape.load(path)


def test_any_damage_is_refused(path):
    anyshape.compile(layer(W)).save(path)
    data = path.read_bytes()

    def assert_refused(damaged, message):
        path.write_bytes(damaged)
        with pytest.raises(ModelError, match=f"m.anyshape.*({message})"):
            anyshape.load(path)

    for length in (0, 5, 40, 64, len(data) // 2, len(data) - 1):
        assert_refused(data[:length], "truncated")
    for i in (*range(64), *range(64, len(data), 211), len(data) - 1):
        assert_refused(data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :], "damaged|truncated|newer")
    assert_refused(data + b"\0", "damaged")
    assert_refused(data[:12] + b"\2" + data[13:], "format 2.*upgrade")
    assert_refused(layer(W).SerializeToString(), "not a saved anyshape model")
    path.unlink()
    with pytest.raises(ModelError, match="No such file"):
        anyshape.load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    anyshape.compile(layer(W)).save(path)

    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(anyshape.Error, match=r"cannot save.*No space"):
        anyshape.compile(layer(-W)).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_is_layer(anyshape.load(path), W)


@posix_only
def test_a_private_file_stays_private_and_a_name_may_be_long(path, monkeypatch):
    path, modes = path.with_name("\N{GRINNING FACE}" * 60), []
    path.touch(0o600)
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(os.fstat(file).st_mode & 0o777))
    anyshape.compile(layer(W), shapes={"x": [np.array(3), np.int8(40)]}).save(path)
    assert [*modes, path.stat().st_mode & 0o777] == [0o600, 0o600]
    assert_is_layer(anyshape.load(path), W)


def test_weights_that_changed_since_compiling_are_not_saved(path, tmp_path):
    onnx.save(layer(W), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    models = [anyshape.compile(tmp_path / "m.onnx") for _ in ("compiled", "cached")]
    overwrite(tmp_path / "weights", (-W).tobytes())
    for model in models:
        with pytest.raises(ModelError, match="weights' has changed"):
            model.save(path)


def test_code_for_another_architecture_is_saved_and_never_run(path):
    foreign = "cpu:haswell" if "neon" in host_target().features else "cpu:neoverse-n1"
    assert saved.save(provider_of(layer(W), foreign, Options()), path).programs == 1
    loaded = anyshape.load(path)
    assert loaded.stats.origin == "rebuilt"
    assert_is_layer(loaded, W)


@pytest.mark.skipif("avx2" not in host_target().features, reason="it plays an older x86 CPU")
def test_a_cpu_that_lacks_an_instruction_rebuilds(path, monkeypatch):
    anyshape.compile(layer(W), target="cpu:haswell").save(path)
    assert anyshape.load(path).stats.origin == "loaded"
    assert anyshape.load(path, target="cpu:x86-64").stats.origin == "rebuilt"
    assert {"avx512vbmi", "avx512fp16"} <= resolve_target("cpu:sapphirerapids").lacks
    older = TargetMachine(host_target().triple, "nehalem", resolve_target("cpu:nehalem").features)
    monkeypatch.setattr("anyshape.target.host_target", lambda: older)
    loaded = anyshape.load(path)
    assert loaded.stats.origin == "rebuilt"
    assert_is_layer(loaded, W)


# These files were saved once. They are never to be made again: users have the like.
FORMAT_1 = Path(__file__).with_name("format1")


def test_an_onnx_model_of_format_1():
    model = anyshape.load(FORMAT_1 / "onnx.anyshape")
    w, x = counting(20, 16) / 100 - 1, weight(5, 20)
    assert model.inputs == [("x", np.float32, ("rows", 20))]
    np.testing.assert_allclose(model(x)["y"], np.maximum(x @ w + 0.5, 0), atol=1e-4)
    np.testing.assert_allclose(model(x=x, bias=[2.0])["y"], np.maximum(x @ w + 2, 0), atol=1e-4)
    metadata = anyshape.InferenceSession(FORMAT_1 / "onnx.anyshape").get_modelmeta()
    assert metadata.custom_metadata_map == {"purpose": "format 1"}


def test_a_pytorch_model_of_format_1():
    """It is a Linear, a LayerNorm, a tanh and a mean over the middle axis, with counted weights."""
    path = FORMAT_1 / "aten.anyshape"
    model, x = anyshape.load(path), weight(3, 5, 20)
    h = x @ (counting(16, 20) % 7 / 10).T + counting(16)
    normed = (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(model(x=x)["y"], np.tanh(normed).mean(1), atol=1e-5)
    script = f"import sys, anyshape; anyshape.load({str(path)!r}); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"False"
