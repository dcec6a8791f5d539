"""Element types. They are NumPy dtypes; bfloat16 and the narrow floats come from ml_dtypes."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_FLOATS = frozenset(["float16", "bfloat16", "float32", "float64"])


def is_float(dtype: DType) -> bool:
    return dtype.type.__name__ in _FLOATS


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_computable(dtype: DType) -> bool:
    """Whether `dtype` has arithmetic. Others, such as float8, are only moved and reinterpreted."""
    return dtype.kind in "biu" or is_float(dtype)


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` runs in."""
    return FLOAT32 if dtype.itemsize == 2 and is_float(dtype) else dtype


def first_element(array: Array) -> Any:
    """The first element of `array`, without `array.flat`, which fails above rank 32."""
    return array[(0,) * array.ndim]
