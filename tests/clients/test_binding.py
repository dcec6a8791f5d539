"""`IOBinding`, `OrtValue` and `run_async`: one script gives the same with either library."""

import json
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from frontends.text_models import counting, parse
from onnxruntime.capi import onnxruntime_pybind11_state as peer_errors

import anyshape

MODEL = parse("""g (float[n, 2] x) => (float[n, 2] y, int64[n] z)
    { y = Add(x, x)  z = ArgMax<axis = 1, keepdims = 0>(x) }""").SerializeToString()

pytestmark = pytest.mark.parametrize("ort", [anyshape, onnxruntime], ids=lambda x: x.__name__)


def test_bound_memory_is_read_and_written_in_each_call(ort):
    session, x, y = ort.InferenceSession(MODEL), counting(3, 2), np.zeros((3, 2), np.float32)
    binding = ort.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    for largest in (1, 0):
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        z, copy = binding.copy_outputs_to_cpu()
        assert z.tolist() == [largest] * 3 and y.tolist() == copy.tolist() == (2 * x).tolist()
        assert binding.get_outputs()[1].data_ptr() == y.ctypes.data != copy.ctypes.data
        x *= -1
    binding.bind_cpu_input("x", counting(1, 2))
    binding.clear_binding_outputs()
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    with pytest.raises((RuntimeError, peer_errors.InvalidArgument), match=r"shape|its buffer is"):
        session.run_with_iobinding(binding)


def test_an_output_may_be_its_input(ort):
    session, x = ort.InferenceSession(MODEL), counting(2, 2)
    binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(x)
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert x.tolist() == (4 * counting(2, 2)).tolist()


def test_values(ort):
    value = ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32)
    value.update_inplace(counting(3, 2))
    facts = value.shape(), value.data_type(), value.element_type(), value.device_name()
    assert facts == ([3, 2], "tensor(float)", 1, "cpu")
    assert value.is_tensor() and value.has_value() and value.tensor_size_in_bytes() == 24
    for engine in {anyshape, ort}:
        session = engine.InferenceSession(MODEL)
        (y,) = session.run_with_ort_values(["y"], {"x": value})
        assert y.numpy().tolist() == session.run(["y"], {"x": value})[0].tolist()
        assert np.from_dlpack(y).tolist() == (2 * counting(3, 2)).tolist()
        with pytest.raises(peer_errors.InvalidArgument):
            session.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(np.ones((1, 2)))})


def test_run_async_reports_results_and_errors(ort):
    options, done = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(MODEL, options)
    feeds = [{"x": counting(1, 2)}, {"x": counting(1, 3)}]
    for number, feed in enumerate(feeds):
        session.run_async(["z"], feed, lambda *given: done.put(given), number)
    good, bad = sorted((done.get(timeout=60) for _ in feeds), key=lambda given: given[1])
    assert (good[0][0].tolist(), good[2]) == ([1], "")
    assert bad[0] == [] and "x" in bad[2]


def test_a_profile_has_each_call(ort, tmp_path, recwarn):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "calls")
    session = ort.InferenceSession(MODEL, options)
    for rows in (1, 2):
        session.run(None, {"x": counting(rows, 2)})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events].count("model_run") == 2
