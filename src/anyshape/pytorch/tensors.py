"""Zero-copy conversion between torch tensors and NumPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from anyshape.errors import InputError
from anyshape.graph import Array, DType
from anyshape.runtime.dtypes import numpy_dtype


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def as_array(tensor: Any) -> Any:
    """Anything but a tensor passes through."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    if not tensor.is_cpu:
        raise InputError(f"operators run on the CPU, but a tensor is on {tensor.device}")
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(numpy_dtype(tensor.dtype))
    try:
        return tensor.numpy()
    except RuntimeError:  # it needs a gradient, or is a lazily negated view
        return tensor.numpy(force=True)
    except TypeError as error:
        raise InputError(f"a tensor of dtype {tensor.dtype} cannot be used: {error}") from None


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch_dtype(array.dtype))
    return torch.from_numpy(array)


def host_arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    return {name: as_array(x.detach().cpu()) for name, x in tensors.items()}


def version_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Differs after every change that torch counts. It counts none in inference mode's tensors."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def span_bytes(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last. It must have an element."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
