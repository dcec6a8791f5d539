"""`InferenceSession` beside onnxruntime's, and the `onnx.backend` interface."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from frontends.text_models import counting, parse
from onnxruntime.capi import onnxruntime_pybind11_state as peer_errors

import anyshape
from anyshape import backend

PROTO = parse("""scorer (float["batch size", ?, 2] x, int64[n] ids, float[1] gain)
    => (float["batch size", ?, ?] y, double[picked] z)
    <float[1] gain = {2}, double[3] table = {5, 6, 7}>
    { y = Mul(x, gain)  z = Gather(table, ids) }""")
PROTO.producer_name, PROTO.doc_string, PROTO.graph.doc_string = "a test", "of a model", "a graph"
onnx.helper.set_model_props(PROTO, {"labels": "a\nb"})
MODEL = PROTO.SerializeToString()
FEED = {"x": counting(1, 3, 2), "ids": np.array([2, 0])}


@pytest.fixture(params=["compiled", "cached", "loaded"])
def session(request, tmp_path):
    if request.param == "cached":
        anyshape.compile(MODEL)
    if request.param == "loaded":
        anyshape.compile(MODEL).save(tmp_path / "m")
    session = anyshape.InferenceSession(tmp_path / "m" if request.param == "loaded" else MODEL)
    assert session._model.stats.origin == request.param
    return session


def test_a_model_is_described_as_onnxruntime_describes_it(session):
    peer = onnxruntime.InferenceSession(MODEL)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        ours, theirs = (getattr(each, method)() for each in (session, peer))
        assert [(x.name, x.type, x.shape) for x in ours] == [
            (x.name, x.type, x.shape) for x in theirs
        ]
    for name, value in vars(session.get_modelmeta()).items():
        assert value == getattr(peer.get_modelmeta(), name)
    assert session.get_providers() == peer.get_providers()
    assert session.get_provider_options() == peer.get_provider_options()


def test_subsets_lists_and_overridden_initializers(session):
    peer = onnxruntime.InferenceSession(MODEL)
    lists = {"x": [[[1, 2]]], "ids": [1], "gain": np.float32([0.5])}
    for names, feed in [(None, FEED), ([], FEED), (["z"], FEED), (["z", "y"], lists)]:
        for got, want in zip(session.run(names, feed), peer.run(names, feed), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    with pytest.raises(anyshape.InputError, match="input_feed must map names"):
        session.run(None, list(FEED.values()))


@pytest.mark.parametrize("library", [anyshape, onnxruntime])
def test_options_of_either_library(library):
    options = library.SessionOptions()
    options.intra_op_num_threads = 3
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_mode = library.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = library.get_available_providers()
    session = anyshape.InferenceSession(MODEL, sess_options=options, providers=providers)
    assert session._model._threads == 3 and session.get_session_options() is options
    run_options = library.RunOptions()
    run_options.add_run_config_entry("gpu_graph_id", "-1")
    assert run_options.get_run_config_entry("gpu_graph_id") == "-1"
    assert session.run(["z"], FEED, run_options)[0].tolist() == [7, 5]
    run_options.terminate = True
    with pytest.raises(peer_errors.Fail, match="terminate"):
        session.run(None, FEED, run_options=run_options)


def test_what_has_no_effect_is_warned_of():
    providers = [("DmlExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="'DmlExecutionProvider' is not available"):
        session = anyshape.InferenceSession(MODEL, providers=providers)
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="enable_profiling"):
        anyshape.InferenceSession(MODEL, anyshape.SessionOptions(enable_profiling=True))


@pytest.mark.parametrize(
    ("model", "names", "feed"),
    [
        (MODEL, None, {"x": FEED["x"]}),
        (MODEL, None, FEED | {"other": FEED["x"]}),
        (MODEL, None, FEED | {"x": np.zeros((1, 1, 2))}),
        (MODEL, None, FEED | {"x": counting(1, 1, 3)}),
        (MODEL, None, FEED | {"ids": np.array([3])}),
        (MODEL, ["other"], FEED),
        (MODEL[:50], None, FEED),
        (MODEL.replace(b"Mul", b"Mum"), None, FEED),
        ("no such file.onnx", None, FEED),
    ],
    ids=range(9),
)
def test_clients_catch_the_errors_that_they_know(model, names, feed):
    with pytest.raises(Exception) as theirs:
        onnxruntime.InferenceSession(model).run(names, feed)
    with pytest.raises(theirs.type) as ours:
        anyshape.InferenceSession(model).run(names, feed)
    assert isinstance(pickle.loads(pickle.dumps(ours.value)), anyshape.Error)


def test_the_onnx_backend():
    prepared = backend.prepare(PROTO, "CPU")
    assert isinstance(prepared, onnx.backend.base.BackendRep)
    for inputs in (FEED, list(FEED.values())):
        outputs = prepared.run(inputs)
        assert outputs["z"].tolist() == outputs[1].tolist() == [7, 5]
    np.testing.assert_array_equal(backend.run_model(PROTO, FEED)[0], 2 * FEED["x"])
    node = onnx.helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    assert backend.run_node(node, [counting(2, 3), np.array([1])])[0].tolist() == [3, 12]
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    assert backend.is_compatible(PROTO)
    assert not backend.is_compatible(parse("g (float[n] x) => (float[n] y) { y = local.Odd(x) }"))
    with pytest.raises(anyshape.InputError, match="takes 2 inputs, not 1"):
        prepared.run(FEED["x"])


SCALING = parse("g (float[n, 2] x) => (y) { y = Mul(x, w) }")
SCALING.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, np.float32), "w"))


@pytest.mark.parametrize("library", [anyshape, onnxruntime])
@pytest.mark.parametrize("way", ["initializer", "external", "file"])
def test_options_replace_weights(library, way, tmp_path):
    path, model = tmp_path / "m.onnx", onnx.ModelProto.FromString(SCALING.SerializeToString())
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    anyshape.InferenceSession(path)  # what it leaves in the cache must not serve
    options, w = library.SessionOptions(), np.float32([3, 5])
    value = onnxruntime.OrtValue.ortvalue_from_numpy(w)
    if way == "initializer":
        options.add_initializer("w", value)
    elif way == "external":
        options.add_external_initializers(["w"], [value])
    else:
        options.add_external_initializers_from_files_in_memory(["weights"], [w.view("u1")], [8])
    engines = {anyshape, library}
    sessions = [engine.InferenceSession(path, options) for engine in engines]
    for session in sessions:
        assert session.run(None, {"x": np.ones((1, 2), "f")})[0].tolist() == [[3, 5]]


@pytest.mark.parametrize("is_file", [False, True])
def test_an_exported_program(is_file, tmp_path):
    layer, x = torch.nn.Linear(4, 3).requires_grad_(False), torch.randn(5, 4)
    source = torch.export.export(layer, (x[:2],), dynamic_shapes=({0: torch.export.Dim("n")},))
    if is_file:
        torch.export.save(source, source := tmp_path / "model.pt2")
    session = anyshape.InferenceSession(source)
    ((given,), (result,)) = session.get_inputs(), session.get_outputs()
    assert (given.name, result.name, result.shape) == ("input", "output", [given.shape[0], 3])
    (y,) = session.run(["output"], {"input": x.numpy()})
    np.testing.assert_allclose(y, layer(x).numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "size", "message"), [("v", 2, "no initializer 'v'"), ("w", 3, r"is float32\[2\]")]
)
def test_a_weight_that_fits_nowhere_is_refused(name, size, message):
    options = anyshape.SessionOptions()
    options.add_initializer(name, np.ones(size, np.float32))
    with pytest.raises(anyshape.ModelError, match=message):
        anyshape.InferenceSession(SCALING.SerializeToString(), options)


@pytest.mark.parametrize("library", [anyshape, onnxruntime])
def test_options_fix_free_dimensions(library):
    model, options = onnx.ModelProto.FromString(MODEL), library.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_TIME"
    options.add_free_dimension_override_by_name("batch size", 1)
    options.add_free_dimension_override_by_name("unused", 9)
    options.add_free_dimension_override_by_denotation("data_time", 3)
    for engine in {anyshape, library}:
        session = engine.InferenceSession(model.SerializeToString(), options)
        assert [x.shape for x in session.get_inputs()] == [[1, 3, 2], ["n"]]
        assert session.run(["y"], FEED)[0].tolist() == (2 * FEED["x"]).tolist()
        with pytest.raises(peer_errors.InvalidArgument):
            session.run(None, FEED | {"x": counting(2, 3, 2)})


def test_what_cannot_be_honoured_is_refused(monkeypatch):
    with pytest.raises(anyshape.Error, match="built for onnxruntime"):
        anyshape.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(anyshape.Error, match="adapters are not supported"):
        anyshape.RunOptions().add_active_adapter(object())
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", ".")
    with pytest.raises(anyshape.Error, match="folder_path is not supported"):
        anyshape.InferenceSession(MODEL, options)
    monkeypatch.setattr("anyshape.session.switches._is_seeded", False)  # restores it
    anyshape.set_seed(1)
    noise = "g (float[n] x) => (float[n] y) { y = RandomNormalLike%s(x) }"
    anyshape.InferenceSession(parse(noise % "<seed = 1.0>"))
    with pytest.raises(anyshape.Error, match="set_seed does not reach"):
        anyshape.InferenceSession(parse(noise % ""))


def test_an_adapter_is_refused(tmp_path):
    written = onnxruntime.AdapterFormat()
    written.set_parameters({"gain": onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([7]))})
    written.export_adapter(str(tmp_path / "lora"))
    adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    adapter.Load(str(tmp_path / "lora"))
    options.add_active_adapter(adapter)
    with pytest.raises(anyshape.Error, match="adapters are not supported"):
        anyshape.InferenceSession(MODEL).run(None, FEED, options)


def test_options_from_before_the_import_are_refused_if_they_may_have_weights():
    script = f"""
import numpy, onnxruntime
plain, options = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
import anyshape
anyshape.InferenceSession({SCALING.SerializeToString()!r}, plain)
value = onnxruntime.OrtValue.ortvalue_from_numpy(numpy.ones(2, "f"))
anyshape.InferenceSession({SCALING.SerializeToString()!r}, options)
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "line 7" in child.stderr and "import anyshape first" in child.stderr


@pytest.mark.parametrize("make", [anyshape.compile, anyshape.InferenceSession])
def test_pickling_is_refused_with_advice(make):
    made = make(MODEL)
    assert type(copy.copy(made)) is type(made)
    for clone in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match=r"cannot be pickled.*model\.save"):
            clone(made)
