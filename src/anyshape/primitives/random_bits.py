"""Counter-based random numbers: each is a pure function of a key and a counter."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from anyshape.dims import Facts, Shape
from anyshape.graph import Array, TensorType
from anyshape.graph.dtypes import INT64
from anyshape.loops.scalar_builder import NUMPY, ScalarBuilder
from anyshape.primitives.base import Fusible, Site

if TYPE_CHECKING:
    from anyshape.loops import Term

V = TypeVar("V")

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


@dataclass(frozen=True)
class RandomBits(Fusible):
    """A uint64 for each int64 counter, on (key, counters). The key is an int64 scalar."""

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        key, counters = operands
        assert key == TensorType(INT64, ()) and counters.dtype == INT64
        return TensorType(_UINT64, counters.shape)

    def evaluate(self, *operands: Array) -> Array:
        return _threefry(NUMPY, *operands)

    def lower(self, site: Site, index: Shape) -> Term:
        return _threefry(site.terms, site.read(0, ()), site.read(1, index))


def _threefry(b: ScalarBuilder[V], key: V, counter: V) -> V:
    """Threefry-2x32 of 20 rounds, by Salmon and others. It only adds, rotates and xors 32 bits."""

    def halves(x: V) -> list[V]:
        high = b.apply("shift_right", x, b.literal(32, INT64))
        return [b.convert(half, _UINT32) for half in (x, high)]

    def by(function: str, x: V, number: int) -> V:
        return b.apply(function, x, b.literal(number, _UINT32))

    keys = halves(key)
    keys.append(by("bit_xor", b.apply("bit_xor", *keys), _PARITY))
    x, y = (b.apply("add", *pair) for pair in zip(halves(counter), keys, strict=False))
    for turn, rotations in zip(range(1, 6), itertools.cycle(_ROTATIONS)):
        for bits in rotations:
            x = b.apply("add", x, y)
            rotated = b.apply("bit_or", by("shift_left", y, bits), by("shift_right", y, 32 - bits))
            y = b.apply("bit_xor", rotated, x)
        x = b.apply("add", x, keys[turn % 3])
        y = b.apply("add", y, by("add", keys[(turn + 1) % 3], turn))
    high = b.apply("shift_left", b.convert(y, _UINT64), b.literal(32, _UINT64))
    return b.apply("bit_or", high, b.convert(x, _UINT64))
