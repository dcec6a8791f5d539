"""What the generator knows about a tensor: its value in each of the graph's feeds."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

FEEDS = 5
MASK = 1e8  # from here on a number is a mask, and no part of the data's magnitude

Dim = tuple[int, ...]  # one size for each feed
Shape = tuple[Dim, ...]

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def fixed(size: int) -> Dim:
    return (size,) * FEEDS


ONE = fixed(1)


def is_fixed(dim: Dim) -> bool:
    return len(set(dim)) == 1


def count(shape) -> np.ndarray:
    """The number of elements in each feed."""
    return np.prod([ONE, *shape], axis=0)


def peak(array: np.ndarray) -> float:
    sizes = np.abs(array.astype(FLOAT64))
    return float(sizes.max(initial=0, where=sizes < MASK))


@dataclass(eq=False)
class Tensor:
    name: str
    values: list[np.ndarray]
    exact: bool  # every correct engine computes these very numbers
    scale: np.ndarray  # for each feed, the magnitude that its rounding errors are relative to

    @property
    def dtype(self) -> np.dtype:
        return self.values[0].dtype

    @property
    def rank(self) -> int:
        return self.values[0].ndim

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(zip(*(value.shape for value in self.values), strict=True))

    @functools.cached_property
    def peaks(self) -> np.ndarray:
        return np.array([peak(value) for value in self.values])

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_number(self) -> bool:
        return self.dtype != BOOL

    @property
    def is_ordinary(self) -> bool:
        """Whether it is free of NaN, infinities and huge numbers."""
        return all((np.abs(value.astype(FLOAT64)) < 1e6).all() for value in self.values)
