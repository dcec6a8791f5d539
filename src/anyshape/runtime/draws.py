"""The fallback that draws random numbers. It is plain data, so stored programs can hold it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.runtime.image import Array


@dataclass(eq=False)
class Draws:
    """Standard normal or uniform float64 numbers, new in each call."""

    is_normal: bool
    seed: int | None

    def __post_init__(self) -> None:
        self._stream = np.random.RandomState(self.seed)

    def __call__(self, sizes: Array) -> list[Array]:
        draw = self._stream.standard_normal if self.is_normal else self._stream.random_sample
        return [np.asarray(draw(tuple(sizes)))]
