"""The cases of test_replacing.py: python tests/clients/replacing_scripts.py NAME"""

import importlib.metadata
import importlib.util
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import anyshape


def product_with(weight):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 20]>
        g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model.SerializeToString()


def imported_before():
    global Picklable, SessionOptions
    import onnxruntime
    from onnxruntime import InferenceSession, IOBinding, SessionOptions  # only the last is global

    class Picklable(InferenceSession):  # as insightface has
        def __init__(self, model):
            super().__init__(model)
            self.model = model

        def __getstate__(self):
            return self.model

        __setstate__ = __init__

    weight = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    model, feed = product_with(weight), {"x": weight[:3]}
    older = [InferenceSession(model), Picklable(model)]

    def error_of(session):
        binding = IOBinding(session)
        binding.bind_cpu_input("x", feed["x"])
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        (y,) = session.run(None, feed)
        assert y.tolist() == binding.copy_outputs_to_cpu()[0].tolist()
        return np.abs(y - weight[:3] @ weight).max()

    with pytest.raises(anyshape.Error, match="precision is one of"):
        anyshape.replace_onnxruntime(precision="int7")
    assert SessionOptions is not anyshape.SessionOptions
    anyshape.replace_onnxruntime(precision="int8")
    assert SessionOptions is onnxruntime.SessionOptions is anyshape.SessionOptions
    core = onnxruntime.capi.onnxruntime_inference_collection
    kinds = InferenceSession, onnxruntime.InferenceSession, core.InferenceSession, Picklable
    for session in [*(kind(model) for kind in kinds), pickle.loads(pickle.dumps(older[1]))]:
        assert isinstance(session, onnxruntime.InferenceSession) and session._sess is session
        assert session._providers == ["CPUExecutionProvider"]
        assert 1e-3 < error_of(session) < 1  # only anyshape rounds
    for session in (*older, anyshape.InferenceSession(model)):
        assert error_of(session) < 1e-4
    assert not hasattr(older[0], "_model")
    anyshape.replace_onnxruntime()
    assert error_of(InferenceSession(model)) < 1e-4


def file_types():
    import magika

    client = magika.Magika()
    found = client.identify_paths([Path(__file__), Path(__file__).parents[2] / "README.md"])
    return client, [str(each.output.label) for each in found], [each.score for each in found]


def file_types_on_onnxruntime():
    return file_types()[1:]


def magika_without_onnxruntime():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        labels, scores = process.submit(file_types_on_onnxruntime).result()
    replace, path = anyshape.replace_onnxruntime, sys.path
    sys.path = [folder for folder in path if not Path(folder, "onnxruntime").exists()]
    assert importlib.util.find_spec("onnxruntime") is None
    replace()
    assert importlib.util.find_spec("onnxruntime").name == "onnxruntime"
    version = importlib.metadata.version("onnxruntime")
    assert importlib.metadata.packages_distributions()["onnxruntime"] == ["onnxruntime"]
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("onnxruntime-gpu")
    sys.path = path

    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf
    from onnxruntime.transformers.io_binding_helper import TypeHelper

    assert onnxruntime.__version__ == version and onnxruntime.__file__ is None
    assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is np.float32
    with pytest.raises(InvalidProtobuf):
        onnxruntime.InferenceSession(b"no model")
    client, *found = file_types()
    assert found == [labels, pytest.approx(scores, abs=1e-4)] and labels == ["python", "markdown"]
    assert client._onnx_session._model.stats.arena_bytes


def silero_vad_imported_before():
    import silero_vad
    import torch

    theirs = silero_vad.load_silero_vad(onnx=True)
    anyshape.replace_onnxruntime()
    ours = silero_vad.load_silero_vad(onnx=True)
    time = torch.arange(16000) / 16000
    phase = 2 * torch.pi * (120 * time + 30 * time**2)
    voice = sum(torch.sin(k * phase) / k for k in range(1, 12)) * torch.sin(9 * time).relu() / 4
    for audio, rate in [(voice, 16000), (torch.stack([voice[::2], voice[:8000]]), 8000)]:
        got, want = (each.audio_forward(audio, rate) for each in (ours, theirs))
        assert want.max() - want.min() > 0.1
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    assert ours.session._model.stats.arena_bytes and not hasattr(theirs.session, "_model")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("passed")
