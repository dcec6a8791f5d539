"""Turns what callers pass into the arrays that native code reads."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.errors import InputError
from anyshape.runtime.image import Array

_MANTISSA_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}


def as_input(name: str, given: Any, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> Array:
    """`given` as a contiguous, aligned array of `dtype`; it is copied only if it must be."""
    is_typed = hasattr(given, "dtype")
    try:
        array = np.asarray(given.detach() if hasattr(given, "detach") else given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    fits_anyway = not (is_typed or _always_fits(array.dtype, dtype)) and _values_fit(array, dtype)
    check_convertible(name, dtype if fits_anyway else array.dtype, array.shape, dtype, shape)
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])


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
    if source.kind in "iu" and target.name in _MANTISSA_BITS:  # NumPy calls int64 to float64 safe
        return 8 * source.itemsize <= _MANTISSA_BITS[target.name]
    return np.can_cast(source, target, "safe")


def _values_fit(array: Array, target: np.dtype[Any]) -> bool:
    """Python numbers have no width: floats may round to a float type, integers must be exact."""
    if array.size == 0 or (array.dtype.kind == "f" and target.name in _MANTISSA_BITS):
        return True
    with np.errstate(all="ignore"):
        return array.dtype.kind in "iu" and array.astype(target).tolist() == array.tolist()
