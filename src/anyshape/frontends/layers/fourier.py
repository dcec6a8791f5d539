"""Discrete Fourier transforms, as matmuls with a matrix of roots of unity."""

from __future__ import annotations

import math

from anyshape import dims
from anyshape.dims import Size, le
from anyshape.frontends.layers.formula import Formula
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT64, INT64, widened
from anyshape.primitives import GraphBuilder

_NOISE = 1e-15  # what the sine of a rounded multiple of pi leaves
_LONGEST_MATRIX = 2048


def transform(b: GraphBuilder, x: Value, period: Size, inverse: bool, onesided: bool) -> Value:
    """Transforms the last axis but one. The last has a real and perhaps an imaginary part."""
    length, parts = x.shape[-2:]
    b.facts.require(le(1, period), "the length of a transform must be positive")
    b.facts.require(le(1, parts), "a number must have a real part")
    b.facts.require(le(parts, 2), "a number has a real and at most an imaginary part")
    half, to_real = dims.floordiv(period, 2) + 1, inverse and onesided
    used = b.facts.simplify(dims.minimum(length, half if to_real else period))
    z = Formula(b, x).slice(-2, 0, used).to(widened(x.dtype))
    if to_real:  # a frequency stands for its mirror image too, unless it is its own
        is_own = (Formula(b, b.iota(used, 0, 2)) * 2).apply("mod", period).apply("eq", 0)
        z = is_own.choose(z, z * 2)
    count = half if onesided and not inverse else period
    method = _by_matrix if b.facts.proves(le(period, _LONGEST_MATRIX)) else _by_convolution
    y = method(z, period, count, 1 if inverse else -1)
    y = y / period if inverse else y
    return (y.slice(-1, 0) if to_real else y).to(x.dtype).value


def _root(power: Formula, period: Size, sign: int) -> tuple[Formula, Formula]:
    """The parts of `exp(sign 2 pi i power / period)`, exact on the axes."""
    angle = power.apply("mod", period).to(FLOAT64) / period * (sign * 2 * math.pi)
    cos, sin = ((abs(part) < _NOISE).choose(0, part) for part in map(angle.apply, ("cos", "sin")))
    return cos, sin


def _by_matrix(z: Formula, period: Size, count: Size, sign: int) -> Formula:
    """Computes `count` frequencies, by one matmul with the real form of the DFT matrix."""
    b, (*outer, length, parts) = z.b, z.value.shape
    source, part, target, result_part = (
        Formula(b, b.iota(size, axis, 4)) for axis, size in enumerate((length, parts, count, 2))
    )
    cos, sin = _root(source * target, period, sign)
    matrix = part.apply("eq", result_part).choose(cos, (part < result_part).choose(sin, -sin))
    matrix = matrix.to(z.value.dtype).reshape(length * parts, 2 * count)
    y = b.matmul(z.reshape(*outer, length * parts).value, matrix.value)
    return Formula(b, y).reshape(*outer, count, 2)


def _by_convolution(z: Formula, period: Size, count: Size, sign: int) -> Formula:
    """Bluestein's algorithm: between two chirps, a transform of any length is a convolution.

    The convolution may be padded to a square length, whose transform needs only matrices of
    its root.
    """
    b, (length, parts) = z.b, z.value.shape[-2:]
    least = Formula(b, b.scalar(2 * period, FLOAT64)).apply("sqrt").apply("ceil")
    side = b.item(least.to(INT64).value, lower=1)
    padded = side * side
    b.facts.require(le(2 * period, padded), "the transform is too long")

    def chirp(places: Formula, sign: int) -> tuple[Formula, Formula]:
        return _root(places * places, 2 * period, sign)

    places = Formula(b, b.iota(padded, 0, 2))
    signal = b.pad(b.pad(z.to(FLOAT64).value, -1, 0, 2 - parts), -2, 0, padded - length)
    spectrum = _by_square(_times(Formula(b, signal), *chirp(places, sign)), side, -1)
    kernel = _complex(*chirp(places.min(-places + padded), -sign))
    response = _by_square(kernel, side, -1) / padded
    filtered = _by_square(_times(spectrum, response.slice(-1, 0), response.slice(-1, 1)), side, 1)
    return _times(filtered.slice(-2, 0, count), *chirp(places.slice(0, 0, count), sign))


def _by_square(z: Formula, side: Size, sign: int) -> Formula:
    """One step of Cooley and Tukey: transforms the columns of a square, then its rows."""
    b, outer = z.b, z.value.shape[:-2]

    def flipped(square: Formula) -> Formula:
        return Formula(b, b.moveaxis(square.value, -2, -3))

    columns = _by_matrix(flipped(z.reshape(*outer, side, side, 2)), side, side, sign)
    twiddles = _root(Formula(b, b.iota(side, 0, 3)) * b.iota(side, 1, 3), side * side, sign)
    rows = _by_matrix(flipped(_times(columns, *twiddles)), side, side, sign)
    return flipped(rows).reshape(*outer, side * side, 2)


def _times(z: Formula, real: Formula, imaginary: Formula) -> Formula:
    p, q = z.slice(-1, 0), z.slice(-1, 1)
    return _complex(p * real - q * imaginary, p * imaginary + q * real).stored()


def _complex(real: Formula, imaginary: Formula) -> Formula:
    return Formula(real.b, real.b.concat([real.value, imaginary.value], -1))
