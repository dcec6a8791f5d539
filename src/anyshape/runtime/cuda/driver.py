"""ctypes bindings of the CUDA driver API. Native code calls the same functions by address."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from anyshape.errors import Error
from anyshape.runtime.cuda.abi import Cubin
from anyshape.runtime.system.libraries import CUDA_DRIVER, address_of
from anyshape.target import Device

_OLDEST_DRIVER = 12  # it has the `_v2` calls for graphs
_OUT_OF_MEMORY = 2
_MULTIPROCESSORS, _MAJOR, _MINOR, _MOST_SHARED_BYTES = 16, 75, 76, 97
_MOST_DYNAMIC_SHARED_BYTES = 8
_PORTABLE_AND_MAPPED = 3
_RELAXED_CAPTURE = 2

PER_THREAD_STREAM = 2

_P = c_void_p  # also a handle
PARAMETERS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_P,),
    "cuGetErrorString": (c_int, _P),
    "cuDeviceGet": (_P, c_int),
    "cuDeviceGetAttribute": (_P, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_P, c_int),
    "cuCtxGetDevice": (_P,),
    "cuCtxPushCurrent_v2": (_P,),
    "cuCtxPopCurrent_v2": (_P,),
    "cuThreadExchangeStreamCaptureMode": (_P,),
    "cuModuleLoadData": (_P, _P),
    "cuModuleGetFunction": (_P, _P, c_char_p),
    "cuModuleUnload": (_P,),
    "cuFuncSetAttribute": (_P, c_int, c_int),
    "cuMemAlloc_v2": (_P, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemHostAlloc": (_P, c_size_t, c_uint),
    "cuMemHostGetDevicePointer_v2": (_P, _P, c_uint),
    "cuMemFreeHost": (_P,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, _P, c_size_t, _P),
    "cuMemcpyDtoHAsync_v2": (_P, c_uint64, c_size_t, _P),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, _P),
    "cuStreamSynchronize": (_P,),
    "cuStreamIsCapturing": (_P, _P),
    "cuLaunchKernel": (_P, *[c_uint] * 7, _P, _P, _P),
    "cuGraphCreate": (_P, c_uint),
    "cuGraphAddKernelNode_v2": (_P, _P, _P, c_size_t, _P),
    "cuGraphInstantiateWithFlags": (_P, _P, c_uint64),
    "cuGraphExecKernelNodeSetParams_v2": (_P, _P, _P),
    "cuGraphLaunch": (_P, _P),
    "cuGraphExecDestroy": (_P,),
    "cuGraphDestroy": (_P,),
}


def open_library() -> Any:
    return ctypes.CDLL(CUDA_DRIVER)


class Driver:
    def __init__(self) -> None:
        try:
            self._library = open_library()
        except OSError:
            raise Error(
                f"there is no NVIDIA GPU here: the driver, {CUDA_DRIVER}, is not installed"
            ) from None
        if code := self.function("cuInit")(0):
            raise Error(f"there is no usable NVIDIA GPU here: the driver says '{self.text(code)}'")
        self.cuda = self.result("cuDriverGetVersion", kind=c_int) // 1000
        if self.cuda < _OLDEST_DRIVER:
            raise Error(f"the NVIDIA driver is for CUDA {self.cuda}, but 12 or later is needed")
        self._gpus: dict[int, Gpu] = {}

    def function(self, name: str) -> Any:
        function = getattr(self._library, name)
        if function.argtypes is None:
            function.argtypes = PARAMETERS[name]
        return function

    def address(self, name: str) -> int:
        return address_of(self.function(name))

    def text(self, code: int) -> str:
        text = c_char_p()
        self.function("cuGetErrorString")(code, byref(text))
        return (text.value or b"error %d" % code).decode()

    def error(self, doing: str, code: int) -> Exception:
        kind = MemoryError if code == _OUT_OF_MEMORY else Error
        return kind(f"the CUDA driver failed in {doing}: {self.text(code)}")

    def call(self, name: str, *arguments: Any) -> None:
        if code := self.function(name)(*arguments):
            raise self.error(name, code)

    def result(self, name: str, *arguments: Any, kind: Any = c_uint64) -> int:
        """Calls a function whose first parameter points at its result."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return int(result.value)

    def gpu(self, number: int | None = None) -> Gpu:
        """The default is the current context's GPU, which torch and CuPy set; else the first."""
        if number is None:
            current = c_int()
            number = 0 if self.function("cuCtxGetDevice")(byref(current)) else current.value
        return self._gpus.get(number) or self._gpus.setdefault(number, Gpu(self, number))


@functools.cache
def driver() -> Driver:
    return Driver()


class Gpu:
    """One GPU. All work goes to its primary context, which torch and CuPy use too."""

    def __init__(self, driver: Driver, number: int) -> None:
        self.driver, self.number = driver, number
        handle = driver.result("cuDeviceGet", number, kind=c_int)
        major, minor, cores, shared_bytes = (
            driver.result("cuDeviceGetAttribute", attribute, handle, kind=c_int)
            for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS, _MOST_SHARED_BYTES)
        )
        self.device = Device(f"sm_{major}{minor}", cores, shared_bytes)
        self.context = driver.result("cuDevicePrimaryCtxRetain", handle)  # kept until exit

    @contextlib.contextmanager
    def current(self) -> Iterator[Driver]:
        self.driver.call("cuCtxPushCurrent_v2", self.context)
        try:
            yield self.driver
        finally:
            self.driver.function("cuCtxPopCurrent_v2")(byref(c_void_p()))

    def release_with(self, owner: object, name: str, handle: int, keeps: object = None) -> None:
        """Calls `name` once `owner` is gone. What it `keeps` lives until then."""
        weakref.finalize(owner, self._release, name, handle, keeps).atexit = False

    def _release(self, name: str, handle: int, _kept: object) -> None:
        """The driver itself waits for the kernels that may still use the handle.

        The garbage collector may run while any thread captures a stream. A synchronisation would
        void that capture, and so would freeing, outside the relaxed mode.
        """
        with contextlib.suppress(Error), self.current() as driver:
            mode = c_int(_RELAXED_CAPTURE)
            driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                driver.call(name, handle)
            finally:
                driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def load(self, owner: object, cubin: Cubin) -> int:
        """Loads a cubin, and returns the handle of its function."""
        if cubin.cuda > self.driver.cuda:
            raise Error(
                f"the kernels were built for CUDA {cubin.cuda}, but the NVIDIA driver is for CUDA "
                f"{self.driver.cuda}: update the driver, or compile with an older Triton"
            )
        with self.current() as driver:
            module = driver.result("cuModuleLoadData", cubin.code)
            self.release_with(owner, "cuModuleUnload", module)
            function = driver.result("cuModuleGetFunction", module, cubin.name.encode())
            if size := cubin.shared_bytes:  # without asking, it could have only 48 KiB
                driver.call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_BYTES, size)
        return function

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        with self.current() as driver:
            driver.call("cuStreamIsCapturing", stream, byref(status))
        return bool(status.value)


class Allocation:
    """Device memory, for as long as this object lives."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        with gpu.current() as driver:
            self.address = driver.result("cuMemAlloc_v2", max(size, 1))
        gpu.release_with(self, "cuMemFree_v2", self.address)


class MappedMemory:
    """Zeroed host memory that kernels can write, so that reading it takes no copy."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        with gpu.current() as driver:
            self.address = driver.result("cuMemHostAlloc", size, _PORTABLE_AND_MAPPED)
            gpu.release_with(self, "cuMemFreeHost", self.address)
            self.on_device = driver.result("cuMemHostGetDevicePointer_v2", self.address, 0)
        ctypes.memset(self.address, 0, size)
