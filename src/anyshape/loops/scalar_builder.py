"""The interface for pointwise formulas that are written once, for NumPy, terms and LLVM alike."""

from __future__ import annotations

from typing import Protocol, TypeVar

import numpy as np

from anyshape.graph.dtypes import Array, DType
from anyshape.loops.functions import FUNCTIONS

V = TypeVar("V")


class ScalarBuilder(Protocol[V]):
    """The pointwise methods of `TermBuilder`. `apply` takes the name of one of `FUNCTIONS`."""

    def literal(self, value: int | float, dtype: DType, /) -> V: ...

    def apply(self, name: str, /, *operands: V) -> V: ...

    def convert(self, x: V, dtype: DType, /) -> V: ...

    def reinterpret(self, x: V, dtype: DType, /) -> V: ...


class _NumPy:
    def literal(self, value: int | float, dtype: DType) -> Array:
        return np.array(value, dtype)

    def apply(self, name: str, *operands: Array) -> Array:
        return np.asarray(FUNCTIONS[name].on_arrays(*operands))

    def convert(self, x: Array, dtype: DType) -> Array:
        return x.astype(dtype)

    def reinterpret(self, x: Array, dtype: DType) -> Array:
        return x.view(dtype)


NUMPY: ScalarBuilder[Array] = _NumPy()
