"""`OrtValue`: a tensor in memory that its owner may read and write between calls."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape.errors import InputError
from anyshape.runtime.cuda.driver import PER_THREAD_STREAM, Allocation, driver
from anyshape.runtime.image import Array
from anyshape.session.description import tensor_type

_DEFAULT_STREAM = 0


class _OnGpu:
    """A tensor at an address in a GPU's memory, or in a block of its own."""

    def __init__(
        self, number: int, shape: tuple[int, ...], dtype: np.dtype[Any], address: int | None = None
    ) -> None:
        self._gpu, self.shape, self.dtype = driver().gpu(number), shape, dtype
        if address is None:
            self._block = Allocation(self._gpu, math.prod(shape) * dtype.itemsize)
        self.address = self._block.address if address is None else address

    def download(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self._copy("cuMemcpyDtoHAsync_v2", array.ctypes.data, self.address, array.nbytes)
        return array

    def upload(self, array: Array) -> None:
        array = np.ascontiguousarray(array)
        self._copy("cuMemcpyHtoDAsync_v2", self.address, array.ctypes.data, array.nbytes)

    def _copy(self, how: str, to: int, source: int, size: int) -> None:
        """Waits for the owner's work before it, and is done on return."""
        if not size:
            return
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize(self._gpu.number)  # its streams ignore the default one
        with self._gpu.current() as cuda:
            cuda.call("cuStreamSynchronize", _DEFAULT_STREAM)
            cuda.call(how, to, source, size, PER_THREAD_STREAM)
            cuda.call("cuStreamSynchronize", PER_THREAD_STREAM)


class OrtValue:
    """Made by its class methods, and by sessions."""

    def __init__(self, data: Any) -> None:
        self._data = data  # an array, an `_OnGpu`, or the list that stands for a sequence

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """On the CPU it shares the memory of a contiguous array."""
        array = np.asarray(numpy_obj, order="C")
        if not is_gpu(device_type):
            return cls(array)
        value = cls(_OnGpu(device_id, array.shape, array.dtype))
        value.update_inplace(array)
        return value

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        return cls(np.asarray(data, order="C").view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(
            np.zeros(shape, _dtype(element_type)), device_type, device_id
        )

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        """Shares the memory of a contiguous tensor on the CPU."""
        array = np.from_dlpack(data)
        if not array.flags.c_contiguous:
            raise InputError("an OrtValue can only share the memory of a contiguous tensor")
        return cls(array)

    def numpy(self) -> Array:
        return self._data.download() if isinstance(self._data, _OnGpu) else self._data

    def update_inplace(self, data: Any) -> None:
        array = plain(data)
        if (array.dtype, array.shape) != (self._data.dtype, self._data.shape):
            raise InputError(
                f"{array.dtype}{list(array.shape)} does not fit a buffer of "
                f"{self._data.dtype}{self.shape()}"
            )
        if isinstance(self._data, _OnGpu):
            self._data.upload(array)
        else:
            np.copyto(self._data, array)

    def data_ptr(self) -> int:
        return self._data.address if isinstance(self._data, _OnGpu) else self._data.ctypes.data

    def device_name(self) -> str:
        return "cuda" if isinstance(self._data, _OnGpu) else "cpu"

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def data_type(self) -> str:
        return tensor_type(self._data.dtype)

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype

        return np_dtype_to_tensor_dtype(self._data.dtype)

    def tensor_size_in_bytes(self) -> int:
        return int(math.prod(self._data.shape) * self._data.dtype.itemsize)

    def has_value(self) -> bool:
        return self._data is not None

    def is_tensor(self) -> bool:
        return isinstance(self._data, np.ndarray | _OnGpu)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._data.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._data.__dlpack_device__()


def plain(given: Any) -> Any:
    """The array in an `OrtValue`, anyshape's or onnxruntime's. Anything else is left as it is."""
    return given.numpy() if type(given).__name__ == "OrtValue" else given


def at_address(
    device_type: str, device_id: int, element_type: Any, shape: Sequence[int], address: int
) -> OrtValue:
    """Views memory that the caller keeps alive."""
    dtype, sizes = _dtype(element_type), tuple(map(int, shape))
    size = math.prod(sizes) * dtype.itemsize
    if min(sizes, default=0) < 0 or (size and not address):
        raise InputError(f"there is no tensor of shape {list(sizes)} at the address {address}")
    if is_gpu(device_type):
        return OrtValue(_OnGpu(device_id, sizes, dtype, address))
    if not size:
        return OrtValue(np.empty(sizes, dtype))
    return OrtValue(
        np.ndarray(sizes, dtype, memoryview((ctypes.c_char * size).from_address(address)))
    )


def is_gpu(device_type: str) -> bool:
    if device_type not in ("cpu", "cuda"):
        raise InputError(f"the device must be 'cpu' or 'cuda', not {device_type!r}")
    return device_type == "cuda"


def _dtype(element_type: Any) -> np.dtype[Any]:
    """Takes NumPy's types and ONNX's numbers for them."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)  # type: ignore[no-any-return]
    from onnx.helper import tensor_dtype_to_np_dtype

    return tensor_dtype_to_np_dtype(element_type)
