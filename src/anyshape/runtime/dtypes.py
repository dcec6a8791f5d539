"""NumPy dtypes by name, those of ml_dtypes and of torch included."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from anyshape.errors import InputError


def dtype_named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # slow to import, and most models do without

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)


@functools.cache
def numpy_dtype(torch_dtype: Any) -> np.dtype[Any]:
    try:
        return dtype_named(str(torch_dtype).removeprefix("torch."))
    except AttributeError:
        raise InputError(f"the dtype {torch_dtype} is not supported") from None
