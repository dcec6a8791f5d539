"""Counter-based random numbers: each is a pure function of a key and a counter."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from anyshape.dims import Facts, Shape, Size
from anyshape.graph import Array, DType, TensorType
from anyshape.graph.dtypes import INT64
from anyshape.loops.scalar_builder import NUMPY, ScalarBuilder
from anyshape.primitives.base import Fusible, Site, numbers

if TYPE_CHECKING:
    from anyshape.loops import Term

V = TypeVar("V")

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_HASH_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B))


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


@dataclass(frozen=True)
class DropoutScales(Fusible):
    """Spreads each uint64 of random bits to a row of `length` factors: 0, or `1 / (1 - p)`.

    Threefry for each element would cost more than the attention that it masks.
    """

    length: Size
    p: float
    dtype: DType
    is_view = True  # computing it again costs no more than a store and a load

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, (*operands[0].shape, self.length))

    def evaluate(self, *operands: Array) -> Array:
        return self._scales(NUMPY, operands[0][..., None], np.arange(*numbers([self.length])))

    def lower(self, site: Site, index: Shape) -> Term:
        return self._scales(site.terms, site.read(0, index[:-1]), site.terms.index(index[-1]))

    def _scales(self, b: ScalarBuilder[V], bits: V, column: V) -> V:
        """Wellons's lowbias32 hash of the column, with half of `bits` added before each round."""
        x = b.convert(column, _UINT32)
        for half, (shift, factor) in zip(_halves(b, bits), _HASH_ROUNDS, strict=True):
            x = b.apply("add", x, half)
            x = b.apply("bit_xor", x, b.apply("shift_right", x, b.literal(shift, _UINT32)))
            x = b.apply("mul", x, b.literal(factor, _UINT32))
        is_dropped = b.apply("lt", x, b.literal(int(self.p * 2**32), _UINT32))
        return b.apply(
            "select", is_dropped, *(b.literal(n, self.dtype) for n in (0, 1 / (1 - self.p)))
        )


def _halves(b: ScalarBuilder[V], x: V) -> list[V]:
    wide = b.convert(x, _UINT64)
    high = b.apply("shift_right", wide, b.literal(32, _UINT64))
    return [b.convert(half, _UINT32) for half in (wide, high)]


def _threefry(b: ScalarBuilder[V], key: V, counter: V) -> V:
    """Threefry-2x32 of 20 rounds, by Salmon and others. It only adds, rotates and xors 32 bits."""

    def by(function: str, x: V, number: int) -> V:
        return b.apply(function, x, b.literal(number, _UINT32))

    keys = _halves(b, key)
    keys.append(by("bit_xor", b.apply("bit_xor", *keys), _PARITY))
    x, y = (b.apply("add", *pair) for pair in zip(_halves(b, counter), keys, strict=False))
    for turn, rotations in zip(range(1, 6), itertools.cycle(_ROTATIONS)):
        for bits in rotations:
            x = b.apply("add", x, y)
            rotated = b.apply("bit_or", by("shift_left", y, bits), by("shift_right", y, 32 - bits))
            y = b.apply("bit_xor", rotated, x)
        x = b.apply("add", x, keys[turn % 3])
        y = b.apply("add", y, by("add", keys[(turn + 1) % 3], turn))
    high = b.apply("shift_left", b.convert(y, _UINT64), b.literal(32, _UINT64))
    return b.apply("bit_or", high, b.convert(x, _UINT64))
