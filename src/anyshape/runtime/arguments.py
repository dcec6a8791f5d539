"""Validates a call's inputs, and converts them to the arrays that native code reads."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from anyshape.errors import InputError
from anyshape.runtime.dtypes import dtype_named
from anyshape.runtime.image import Array
from anyshape.runtime.system.available_memory import require_room

_MANTISSA_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}


def as_input(name: str, given: Any, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> Array:
    """Returns `given` as a contiguous, aligned array of `dtype`, copied only if it must be."""
    array, is_typed = as_array(name, given), hasattr(given, "dtype")
    fits_anyway = not (is_typed or _always_fits(array.dtype, dtype)) and _values_fit(array, dtype)
    check_convertible(name, dtype if fits_anyway else array.dtype, array.shape, dtype, shape)
    return dense(name, array, dtype)


def as_array(name: str, given: Any) -> Array:
    """Converts `given` to an array, without a copy if NumPy can view its memory."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(given, getattr(torch, "Tensor", ())):
            return _viewed(torch, given)
        masked = sys.modules.get("numpy.ma")
        if masked is not None and type(given) is not np.ndarray and masked.is_masked(given):
            raise ValueError("some elements are masked, so fill them first")
        if hasattr(given, "__dlpack__") and not hasattr(given, "__array__"):
            return np.from_dlpack(given)
        return np.asarray(given)
    except (TypeError, ValueError, RuntimeError, BufferError, MemoryError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None


def _viewed(torch: Any, tensor: Any) -> Array:
    """Views a torch tensor as an array.

    NumPy knows nothing of gradients, of lazy negation, or of bfloat16 and the 8-bit floats.
    """
    tensor = tensor.detach().resolve_conj().resolve_neg()
    kind = str(tensor.dtype).removeprefix("torch.")
    if not kind.startswith(("bfloat16", "float8")):
        return np.asarray(tensor.numpy())
    bits = tensor.view(torch.int16 if kind == "bfloat16" else torch.int8)
    return np.asarray(bits.numpy()).view(dtype_named(kind))


def dense(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Returns `array` contiguous and aligned.

    A view, such as a broadcast one, may be far larger as a copy.
    """
    try:
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype):
            require_room(array.size * dtype.itemsize)
        return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    except (MemoryError, ValueError):
        raise InputError(
            f"input {name!r} must be copied, but {array.size * dtype.itemsize:,} bytes are more "
            "than can be allocated"
        ) from None


def check_convertible(
    name: str,
    given_dtype: np.dtype[Any],
    given_shape: tuple[int, ...],
    dtype: np.dtype[Any],
    shape: tuple[Any, ...],
) -> None:
    if len(given_shape) == len(shape) and _always_fits(given_dtype, dtype):
        return
    expected = f"{dtype}[{', '.join(map(str, shape))}]"
    if len(given_shape) != len(shape):
        raise InputError(
            f"input {name!r} must have rank {len(shape)}, as in {expected}, "
            f"but has shape {list(given_shape)}"
        )
    raise InputError(
        f"input {name!r} must be {expected}, and converting from {given_dtype} could lose data"
    )


def _always_fits(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether a cast is lossless for every value.

    NumPy's "safe" is not enough: it rounds int64 to float64, and a byte to a float of 8 bits.
    Some releases of ml_dtypes round between their narrow types, so every value of those is tried.
    """
    if source == target:
        return True
    if source.kind == "V" and source.itemsize == 1 and np.can_cast(source, target):
        values = np.arange(256, dtype=np.uint8).view(source)
        with np.errstate(invalid="ignore"):
            return np.array_equal(values.astype(target).astype(float), values.astype(float), True)
    if source.kind in "biu" and "float" in target.name:
        if source.kind == "b":
            return target.name != "float8_e8m0fnu"  # which has no zero
        return 8 * source.itemsize <= _MANTISSA_BITS.get(target.name, 0)
    return np.can_cast(source, target, "safe")


def _values_fit(array: Array, target: np.dtype[Any]) -> bool:
    """Python numbers have no width: floats may round to a float type, integers must be exact."""
    if array.size == 0 or (array.dtype.kind == "f" and target.name in _MANTISSA_BITS):
        return True
    with np.errstate(all="ignore"):
        return array.dtype.kind in "iu" and array.astype(target).tolist() == array.tolist()
