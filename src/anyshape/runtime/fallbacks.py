"""Runs an operator that has no lowering, in NumPy or PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyshape.errors import Error, InputError
from anyshape.runtime.image import Array, PythonCall


def run_fallback(call: PythonCall, operands: Sequence[Array]) -> list[Array]:
    """Calls a fallback and checks its results' types. The fallback may write to `operands`."""
    try:
        results = list(map(np.asarray, call.function(*operands)))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{call.name}: {error}") from error
    for port, result in zip(call.results, results, strict=True):
        if (result.dtype, result.ndim) != (port.dtype, len(port.size_cells)):
            raise Error(
                f"{call.name} gave {result.dtype}{list(result.shape)}, "
                f"not {port.dtype} of rank {len(port.size_cells)}"
            )
    return results
