"""Random number generation, as a NumPy fallback. It is plain data, so stored programs hold it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.runtime.image import Array


@dataclass(eq=False)
class RandomGenerator:
    """Generates standard normal or uniform float64 numbers, new in each call."""

    is_normal: bool
    seed: int | None

    def __post_init__(self) -> None:
        self._seeded = None if self.seed is None else np.random.RandomState(self.seed)

    def __call__(self, sizes: Array) -> list[Array]:
        # An unseeded generator that is kept would repeat in forks.
        stream = self._seeded or np.random.default_rng()
        draw = stream.standard_normal if self.is_normal else stream.random
        return [np.asarray(draw(tuple(sizes)))]
