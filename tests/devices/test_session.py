"""A session with the CUDA provider, and buffers in the GPU's memory."""

import numpy as np
import pytest
from devices import models

import anyshape

CUDA = "CUDAExecutionProvider"
MODEL = models.parsed("g (float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }")


def test_buffers_on_the_gpu(gpu):
    session = anyshape.InferenceSession(MODEL, providers=[(CUDA, {"device_id": 0})])
    assert session.get_provider_options()[CUDA] == {"device_id": "0"}
    assert anyshape.get_device() == "GPU"
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    given, buffer = (anyshape.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for _ in range(2))
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, given.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, x.shape, buffer.data_ptr())
    session.run_with_iobinding(binding)
    assert buffer.numpy().tolist() == (2 * x).tolist()
    binding.bind_ortvalue_input("x", buffer)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    assert (y.device_name(), y.numpy().tolist()) == ("cuda", (4 * x).tolist())


def test_a_device_id_that_names_no_gpu_is_refused(stand_in):
    anyshape.get_available_providers()
    stand_in.driver.failing["cuDeviceGet"] = 101
    with pytest.raises(anyshape.Error, match="no GPU with the device_id '5'"):
        anyshape.InferenceSession(MODEL, providers=[CUDA], provider_options=[{"device_id": "5"}])
