"""Each test that takes `gpu` runs on a stand-in for the driver, and again on a real GPU."""

import gc
import importlib.util

import numpy as np
import pytest
import torch

from anyshape import Error
from anyshape.kit import direct, torch_operator
from anyshape.moe import layer, program
from anyshape.pytorch.tensors import as_array, as_tensor
from anyshape.runtime.cuda import arrays, driver

pytest.register_assert_rewrite("devices.checks")


def _forget_the_driver():
    programs = direct.compiled_for_gpu, program.compile_for_gpu, torch_operator._prepared
    for cached in (driver.driver, arrays.library, arrays.torch_on, *programs):
        cached.cache_clear()
    gc.collect()


class RealGpu:
    is_real, device = True, "cuda"

    def tensor(self, array):
        return as_tensor(np.array(array, order="C")).to(self.device)

    def numpy(self, tensor):
        return as_array(tensor.detach().cpu())


class StoodInGpu(RealGpu):
    """Tensors on the CPU pass for tensors on the GPU. `stream` is torch's current one."""

    is_real, device = False, "cpu"

    def __init__(self, patch):
        from devices import stand_in

        self.driver, self.stream = stand_in.install(patch.setattr), 0
        patch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)
        patch.setattr(arrays, "Torch", self._library())
        for module in (torch_operator, layer):
            patch.setattr(module, "torch_on", lambda _: self.arrays)

    @property
    def arrays(self):
        return arrays.library(arrays.Torch, driver.driver().gpu())

    def _library(self):
        gpu = self

        def adopt(tensor):
            if tensor.numel():
                gpu.driver.adopt(tensor.detach().reshape(-1).view(torch.uint8).numpy())

        class OnTheCpu(arrays.Torch):
            def __init__(self, *given):
                super().__init__(*given)
                self.device = torch.device("cpu")
                self.quick_empty = torch._C._dynamo.guards._empty_strided_cpu

            def stream(self):
                return gpu.stream

            def maker(self, shape, dtype):
                plain = super().maker(shape, dtype)

                def make():
                    tensor = plain()
                    tensor.reshape(-1).view(torch.uint8).fill_(0xFF)
                    adopt(tensor)
                    return tensor

                return make

            def dense(self, tensor):
                taken = super().dense(tensor)
                adopt(taken.array)
                return taken

        return OnTheCpu

    def numpy(self, tensor):
        self.driver.drain()
        return super().numpy(tensor)


@pytest.fixture
def triton():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed: `make test-devices` runs this")


@pytest.fixture
def stand_in(triton):
    _forget_the_driver()
    with pytest.MonkeyPatch.context() as patch:
        gpu = StoodInGpu(patch)
        yield gpu
        gpu.driver.drain()
        _forget_the_driver()
    assert not gpu.driver.faults, gpu.driver.faults[0]
    assert not gpu.driver.contexts


@pytest.fixture(scope="session")
def cache_of_cubins(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cubins"))


@pytest.fixture
def real_gpu(triton, cache_folder, cache_of_cubins, monkeypatch):
    try:
        driver.driver()
    except Error as error:
        pytest.skip(str(error))
    if not torch.cuda.is_available():
        pytest.skip("there is a GPU, but this torch cannot use it")
    monkeypatch.setenv("ANYSHAPE_CACHE_DIR", cache_of_cubins)
    return RealGpu()


@pytest.fixture(params=["stand_in", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(request.param)
