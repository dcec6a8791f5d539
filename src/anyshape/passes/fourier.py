"""Algorithms for Fourier transforms: a matmul, an FFT, or Bluestein's convolution around either."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from anyshape import dims
from anyshape.dims import Size, le
from anyshape.frontends.layers.formula import Formula
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import FLOAT64, INT64
from anyshape.primitives import GraphBuilder
from anyshape.primitives.fourier import FastFourier, Fourier
from anyshape.primitives.regions import build_if

_NOISE = 1e-15  # what the sine of a rounded multiple of pi leaves
# Up to these lengths, a matmul is faster than an FFT, and than a convolution by three FFTs.
_SHORT, _SHORT_FOR_A_CONVOLUTION, _SHORT_ON_A_DEVICE = 64, 512, 2048
_SMOOTH = 2**27 * 3**8 * 5**6 * 7**3  # its divisors are products of the FFT's radices


@dataclass(frozen=True)
class _Complex:
    real: Formula
    imaginary: Formula

    @classmethod
    def of(cls, z: Formula, length: Size) -> _Complex:
        """Splits `[..., at most length, 1 or 2]`. What is missing is zero."""
        b, (*outer, given, parts) = z.b, z.value.shape
        whole = Formula(b, b.pad(b.pad(z.value, -1, 0, 2 - parts), -2, 0, length - given))
        return cls(*(whole.slice(-1, part).reshape(*outer, length) for part in (0, 1)))

    def __mul__(self, other: _Complex) -> _Complex:
        return _Complex(
            self.real * other.real - self.imaginary * other.imaginary,
            self.real * other.imaginary + self.imaginary * other.real,
        )

    def map(self, change: Callable[[Formula], Formula]) -> _Complex:
        return _Complex(change(self.real), change(self.imaginary))

    def joined(self) -> Formula:
        b = self.real.b
        parts = [b.unsqueeze(part.value, [-1]) for part in (self.real, self.imaginary)]
        return Formula(b, b.concat(parts, -1))


# From rows, a count and whether it is the inverse, to so many of their frequencies.
_Transform: TypeAlias = Callable[[_Complex, Size, bool], Formula]


def transform_on_cpu(b: GraphBuilder, op: Fourier, z: Value) -> Value:
    period, is_smooth = op.period, dims.eq(dims.mod(_SMOOTH, op.period), 0)
    longest = _SHORT_FOR_A_CONVOLUTION if b.facts.prove(is_smooth) is False else _SHORT
    if b.facts.proves(le(period, longest)):
        return _by_matrix(Formula(b, z), op).value

    def directly(r: GraphBuilder) -> list[Value]:
        return [_by_fft(_Complex.of(Formula(r, z), period), op.count, op.is_inverse).value]

    def by_convolution(r: GraphBuilder) -> list[Value]:
        least = Formula(r, r.scalar(2 * period, FLOAT64))
        bits = ((least.apply("log") / math.log(2)).apply("ceil") - 3).max(0).to(INT64)
        unit = Formula(r, r.apply("shift_left", 1, bits.value))  # so there are at most 9 of them
        padded = r.item(((unit + (2 * period - 1)) / unit * unit).value, lower=1)
        return [_by_convolution(Formula(r, z), op, padded, _by_fft)]

    return build_if(b, is_smooth.truth, directly, by_convolution, informs=False)[0]


def transform_on_device(b: GraphBuilder, op: Fourier, z: Value) -> Value:
    """A long transform is a convolution of a square length, which needs matrices of its root."""
    if b.facts.proves(le(op.period, _SHORT_ON_A_DEVICE)):
        return _by_matrix(Formula(b, z), op).value
    least = Formula(b, b.scalar(2 * op.period, FLOAT64)).apply("sqrt").apply("ceil")
    side = b.item(least.to(INT64).value, lower=1)

    def by_square(rows: _Complex, count: Size, is_inverse: bool) -> Formula:
        return _by_square(rows, side, is_inverse).slice(-2, 0, count)

    return b.cast(_by_convolution(Formula(b, z).to(FLOAT64), op, side * side, by_square), z.dtype)


def _roots(power: Formula, period: Size, is_inverse: bool, dtype: DType) -> _Complex:
    """`exp(-2 pi i power / period)`, or its inverse, for powers below it. Exact on the axes."""
    angle = power.to(FLOAT64) / period * (2 * math.pi if is_inverse else -2 * math.pi)
    roots = _Complex(angle.apply("cos"), angle.apply("sin"))
    return roots.map(lambda part: (abs(part) < _NOISE).choose(0, part).to(dtype))


def _by_matrix(z: Formula, op: Fourier) -> Formula:
    """One matmul with the real form of the DFT matrix."""
    b, (*outer, length, parts) = z.b, z.value.shape
    source, part, target, result_part = (
        Formula(b, b.iota(size, axis, 4)) for axis, size in enumerate((length, parts, op.count, 2))
    )
    w = _roots((source * target).apply("mod", op.period), op.period, op.is_inverse, z.value.dtype)
    crossed = (part < result_part).choose(w.imaginary, -w.imaginary)
    matrix = part.apply("eq", result_part).choose(w.real, crossed)
    rows = z.reshape(*outer, length * parts)
    y = b.matmul(rows.value, matrix.reshape(length * parts, 2 * op.count).value)
    return Formula(b, y).reshape(*outer, op.count, 2)


def _by_fft(z: _Complex, count: Size, is_inverse: bool) -> Formula:
    b, length = z.real.b, z.real.value.shape[-1]
    w = _roots(Formula(b, b.iota(length)), length, False, z.real.value.dtype)
    parts = (part.value for part in (z.real, z.imaginary, w.real, w.imaginary))
    return Formula(b, b.emit(FastFourier(count, is_inverse), *parts))


def _by_square(z: _Complex, side: Size, is_inverse: bool) -> Formula:
    """One step of Cooley and Tukey: transforms the columns of a square, then its rows."""
    b, outer, op = z.real.b, z.real.value.shape[:-1], Fourier(side, side, is_inverse)

    def flipped(square: Formula) -> Formula:
        return Formula(b, b.moveaxis(square.value, -2, -3))

    columns = _by_matrix(flipped(z.joined().stored().reshape(*outer, side, side, 2)), op)
    powers = Formula(b, b.iota(side, 0, 2)) * b.iota(side, 1, 2)
    turned = _Complex.of(columns, side) * _roots(powers, side * side, is_inverse, FLOAT64)
    rows = _by_matrix(flipped(turned.joined().stored()), op)
    return flipped(rows).reshape(*outer, side * side, 2)


def _by_convolution(z: Formula, op: Fourier, padded: Size, transform: _Transform) -> Value:
    """Bluestein's algorithm: between two chirps, a transform of any length is a convolution.

    The convolution may have any `padded` length from twice the period on.
    """
    b, period, places = z.b, 2 * op.period, Formula(z.b, z.b.iota(padded))
    b.facts.require(le(period, padded), "the transform is too long")
    distances = places.min(-places + padded)
    powers = (distances * distances).apply("mod", period)
    chirp = _roots(powers, period, op.is_inverse, z.value.dtype).map(Formula.stored)

    def spectrum(rows: _Complex) -> _Complex:
        return _Complex.of(transform(rows, padded, False), padded)

    response = spectrum(_Complex(chirp.real / padded, -chirp.imaginary / padded))
    filtered = transform(spectrum(_Complex.of(z, padded) * chirp) * response, op.count, True)
    ends = chirp.map(lambda part: part.slice(0, 0, op.count))
    return (_Complex.of(filtered, op.count) * ends).joined().value
