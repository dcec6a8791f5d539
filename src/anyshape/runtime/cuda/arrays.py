"""Interop with NumPy, torch, CuPy and DLPack. A call uses its library's allocator and stream."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from anyshape.errors import InputError
from anyshape.runtime.arguments import as_input, check_convertible
from anyshape.runtime.cuda.driver import PER_THREAD_STREAM, Allocation, Gpu, driver
from anyshape.runtime.dtypes import numpy_dtype
from anyshape.runtime.image import Array

ALIGNMENT = 16  # kernels are compiled to rely on it
_DLPACK_CUDA = (2, 13)  # device memory, managed memory
_BYTE = np.dtype(np.uint8)


@dataclass(slots=True)
class OnDevice:
    """A contiguous, aligned array in device memory."""

    array: Any
    address: int
    shape: tuple[int, ...]
    library: Library
    is_lent: bool = False  # by a library that does not know our stream
    foreign: Any = None  # the array API namespace of that library

    def to_host(self) -> Array:
        return self.library.to_host(self.array)

    def tobytes(self) -> bytes:
        return self.to_host().tobytes()


Argument: TypeAlias = OnDevice | Array | int  # an int stands for an int64 that only the host reads


class Library:
    """An array library.

    This base class is NumPy, whose arrays are copied to device memory of our own. Its subclasses
    use their library's allocator.
    """

    has_device_arrays = False

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def stream(self) -> int:
        return PER_THREAD_STREAM

    def allocate(self, size: int) -> tuple[Any, int]:
        """Returns an owner and an address.

        The memory is not reused before the stream is done with it.
        """
        allocation = Allocation(self.gpu, size)
        return allocation, allocation.address

    def maker(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Any]:
        """Returns a function that allocates an uninitialised array."""
        raise NotImplementedError

    def address_of(self, array: Any) -> int:
        raise NotImplementedError

    def view(self, owner: Any, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        """Views the start of a block from `allocate` as an array."""
        raise NotImplementedError

    def take(self, name: str, array: Any, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> OnDevice:
        raise NotImplementedError

    def from_dlpack(self, array: Any) -> Any:
        raise NotImplementedError

    def from_interface(self, array: Any) -> Any:
        """Views an object that has `__cuda_array_interface__`."""
        raise NotImplementedError

    def to_host(self, array: Any) -> Array:
        raise NotImplementedError

    def _check_place(self, name: str, number: int) -> None:
        if number != self.gpu.number:
            raise InputError(
                f"input {name!r} is on GPU {number}, but the model is on GPU {self.gpu.number}"
            )


class Torch(Library):
    has_device_arrays = True

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        torch = self._torch = sys.modules["torch"]
        self.device = torch.device("cuda", gpu.number)
        self._dtype = functools.cache(lambda dtype: getattr(torch, dtype.name, None))
        # What torch's own compiler allocates with. It skips the dispatcher, but takes no device.
        quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        self.quick_empty = quick if torch.cuda.device_count() == 1 else None

    def stream(self) -> int:
        """Reads the raw stream as Inductor does: `current_stream()` costs as much as a launch."""
        return self._torch._C._cuda_getCurrentRawStream(self.gpu.number)  # type: ignore[no-any-return]

    def allocate(self, size: int) -> tuple[Any, int]:
        try:
            owner = self.maker((size,), _BYTE)()
        except self._torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        return owner, owner.data_ptr()

    def maker(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Any]:
        if (kind := self._dtype(dtype)) is None:
            raise InputError(f"torch has no dtype {dtype}: call the model with NumPy arrays")
        if self.quick_empty:
            strides = [math.prod(max(n, 1) for n in shape[a + 1 :]) for a in range(len(shape))]
            return functools.partial(self.quick_empty, shape, tuple(strides), kind)
        return functools.partial(self._torch.empty, *shape or [()], dtype=kind, device=self.device)

    def address_of(self, array: Any) -> int:
        return array.data_ptr()  # type: ignore[no-any-return]

    def view(self, owner: Any, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        """Shares the storage but is no view to torch, since autograd would forbid writes to one."""
        return self.maker((0,), dtype)().set_(owner.untyped_storage(), 0, tuple(shape))

    def take(self, name: str, array: Any, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> OnDevice:
        if array.device != self.device:
            self._check_place(name, array.device.index)
        if array.layout is not self._torch.strided:
            raise InputError(f"input {name!r} must be a dense tensor, not {array.layout}")
        if array.dtype is not self._dtype(dtype) or array.ndim != len(shape):
            check_convertible(name, numpy_dtype(array.dtype), tuple(array.shape), dtype, shape)
            array = array.detach().to(self._dtype(dtype))
        return self.dense(array)

    def dense(self, tensor: Any) -> OnDevice:
        address = tensor.data_ptr()
        if address % ALIGNMENT or tensor.is_neg() or not tensor.is_contiguous():
            tensor = tensor.detach().clone(memory_format=self._torch.contiguous_format)
            address = tensor.data_ptr()
        return OnDevice(tensor, address, tensor.shape, self)

    def from_dlpack(self, array: Any) -> Any:
        return self._torch.from_dlpack(array)

    def from_interface(self, array: Any) -> Any:
        return self._torch.as_tensor(array)

    def to_host(self, array: Any) -> Array:
        data = array.detach().reshape(-1).view(self._torch.uint8).cpu().numpy()
        return data.view(numpy_dtype(array.dtype)).reshape(array.shape)  # type: ignore[no-any-return]


class CuPy(Library):
    has_device_arrays = True

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._cupy = sys.modules["cupy"]

    def _current(self) -> Any:
        return self._cupy.cuda.Device(self.gpu.number)

    def stream(self) -> int:
        with self._current():
            return int(self._cupy.cuda.get_current_stream().ptr)

    def allocate(self, size: int) -> tuple[Any, int]:
        owner = self.maker((size,), _BYTE)()  # CuPy's own error is a MemoryError
        return owner, owner.data.ptr

    def maker(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Any]:
        def make() -> Any:
            with self._current():
                return self._cupy.empty(shape, dtype)

        return make

    def address_of(self, array: Any) -> int:
        return int(array.data.ptr)

    def view(self, owner: Any, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        return owner[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(tuple(shape))

    def take(self, name: str, array: Any, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> OnDevice:
        self._check_place(name, array.device.id)
        check_convertible(name, array.dtype, array.shape, dtype, shape)
        if array.dtype != dtype or array.data.ptr % ALIGNMENT or not array.flags.c_contiguous:
            with self._current():
                array = array.astype(dtype, order="C", copy=True)
        return OnDevice(array, array.data.ptr, array.shape, self)

    def from_dlpack(self, array: Any) -> Any:
        with self._current():
            return self._cupy.from_dlpack(array)

    def from_interface(self, array: Any) -> Any:
        with self._current():
            return self._cupy.asarray(array)

    def to_host(self, array: Any) -> Array:
        return array.get()  # type: ignore[no-any-return]


@functools.cache
def library(kind: type[Library], gpu: Gpu) -> Library:
    return kind(gpu)


@functools.cache
def torch_on(device: Any) -> Torch:
    found = library(Torch, driver().gpu(device.index))
    assert isinstance(found, Torch)
    return found


def as_argument(
    gpu: Gpu, name: str, given: Any, dtype: np.dtype[Any], shape: tuple[Any, ...]
) -> OnDevice | Array:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(given, torch.Tensor):
        if given.is_cuda:
            return library(Torch, gpu).take(name, given, dtype, shape)
    elif cupy and isinstance(given, cupy.ndarray):
        return library(CuPy, gpu).take(name, given, dtype, shape)
    elif hasattr(given, "__dlpack_device__") and given.__dlpack_device__()[0] in _DLPACK_CUDA:
        importer = _importer(name, gpu)
        taken = importer.take(name, importer.from_dlpack(given), dtype, shape)
        namespace = getattr(given, "__array_namespace__", None)
        taken.is_lent, taken.foreign = True, namespace and namespace()
        return taken
    elif hasattr(given, "__cuda_array_interface__"):
        importer = _importer(name, gpu)
        if stream := given.__cuda_array_interface__.get("stream"):  # it may still be writing
            with gpu.current() as cuda:
                cuda.call("cuStreamSynchronize", stream)
        taken = importer.take(name, importer.from_interface(given), dtype, shape)
        taken.is_lent = True
        return taken
    return as_input(name, given, dtype, shape)


def _importer(name: str, gpu: Gpu) -> Library:
    """A library that takes the GPU arrays of others."""
    for module, kind in (("cupy", CuPy), ("torch", Torch)):
        try:
            __import__(module)
        except ImportError:
            continue
        return library(kind, gpu)
    raise InputError(f"input {name!r} is on a GPU, and taking it needs torch or CuPy")
