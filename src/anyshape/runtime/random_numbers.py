"""The state behind random operators. It is plain data, so stored programs hold it."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass

import numpy as np

from anyshape.runtime.image import Array


@dataclass(eq=False)
class RandomKeys:
    """Gives a new key each time that its node runs. Native code draws the numbers from that."""

    seed: int | None

    def __post_init__(self) -> None:
        self._turns = itertools.count()

    def __call__(self) -> list[Array]:
        if self.seed is None:  # a state that is kept would repeat in forks
            return [np.frombuffer(os.urandom(8), np.int64).reshape(())]
        return [np.array((self.seed << 32) + next(self._turns), np.uint64).view(np.int64)]


@dataclass(eq=False)
class NumPyUniforms:
    """NumPy's own stream of float64 numbers, by which ONNX's tests define a seeded Dropout."""

    seed: int

    def __post_init__(self) -> None:
        self._stream = np.random.RandomState(self.seed)

    def __call__(self, sizes: Array) -> list[Array]:
        return [np.asarray(self._stream.random(tuple(sizes)))]
