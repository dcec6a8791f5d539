"""Fits the approximations of `anyshape.backends.cpu.vector_math` and writes their coefficients.

Usage: python tools/fit_vector_math.py

A fit in float64 minimises the largest relative error, by Lawson's reweighted least squares. Those
that need more digits interpolate at Chebyshev's nodes, with mpmath.
"""

from __future__ import annotations

import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mpmath
import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import NDArray

Array = NDArray[np.float64]
Curve = Callable[[Array], Array]

OUTPUT = Path(__file__).parents[1] / "src/anyshape/backends/cpu/coefficients.py"
ERF_PIECES, ERF_PIECE_BITS, ERF_PIECE_DEGREE = 32, 3, 4
ROUNDS = 300
ERFC_MIDDLE = 2.5

erf: Curve = np.vectorize(math.erf)


def single(number: float) -> float:
    return float(np.float32(number))


def samples(low: float, high: float, count: int = 600) -> Array:
    """Chebyshev's nodes: dense at the ends, and never at an end or in the middle."""
    return (low + high) / 2 - (high - low) / 2 * np.cos(np.pi * (np.arange(count) + 0.5) / count)


def least_squares(basis: Array, target: Array, weights: Array) -> Array:
    weighted = basis * weights[:, None]
    norms = np.linalg.norm(weighted, axis=0)
    return np.linalg.lstsq(weighted / norms, target * weights, rcond=None)[0] / norms


def minimax(basis: Array, target: Array, scale: Array) -> Array:
    """The combination of columns with the least `max |basis @ c - target| / scale`."""
    emphasis = np.ones_like(target)
    for _ in range(ROUNDS):
        solution = least_squares(basis, target, np.sqrt(emphasis) / scale)
        emphasis = emphasis * np.abs((basis @ solution - target) / scale) + 1e-300
        emphasis /= emphasis.sum()
    return solution


def polynomial(x: Array, y: Array, degree: int, leading: tuple[float, ...] = ()) -> list[float]:
    """Lowest power first, beginning with `leading`.

    Coefficients are rounded to float32 one at a time, and the rest are fitted again to make up
    for it.
    """
    known = dict(enumerate(leading))
    while free := [power for power in range(degree + 1) if power not in known]:
        rest = y - sum(value * x**power for power, value in known.items())
        known[free[0]] = single(minimax(x[:, None] ** np.array(free), rest, np.abs(y))[0])
    return [known[power] for power in range(degree + 1)]


def odd_rational(curve: Curve, end: float, above: int, below: int) -> list[list[float]]:
    """P and Q, of these degrees, with `curve(x) = x P(x^2) / Q(x^2)` up to `end`."""
    x = samples(0, end)
    y, powers = curve(x) / x, (x * x)[:, None] ** np.arange(max(above, below) + 1)
    basis = np.hstack([powers[:, : above + 1], -y[:, None] * powers[:, 1 : below + 1]])
    emphasis, divisor = np.ones_like(x), np.ones_like(x)
    for _ in range(ROUNDS):  # P - y Q is linear; dividing by the last Q makes it the true error
        solution = least_squares(basis, y, np.sqrt(emphasis) / (y * divisor))
        p, q = solution[: above + 1], np.array([1, *solution[above + 1 :]])
        divisor = polyval(x * x, q)
        emphasis = emphasis * np.abs(polyval(x * x, p) / divisor / y - 1) + 1e-300
        emphasis /= emphasis.sum()
    return [[single(c) for c in p], [single(c) for c in q]]


def saturation(p: list[float], q: list[float], start: float) -> float:
    """A point from `start` on where the rational reaches 1, with fused multiply-adds or without."""

    def horner(coefficients: list[float], x: float, rounded: Callable[[float], float]) -> float:
        total = 0.0
        for coefficient in reversed(coefficients):
            total = single(rounded(total * x) + coefficient)
        return total

    for step in range(1024):
        x = single(start + step / 4096)
        square = single(x * x)
        if all(
            single(x * horner(p, square, rounded)) >= horner(q, square, rounded)
            for rounded in (float, single)
        ):
            return x
    raise ArithmeticError("the rational function never reaches 1")


def saturating(curve: Curve, end: float, above: int, below: int) -> tuple[object, ...]:
    p, q = odd_rational(curve, end, above, below)
    return tuple(p), tuple(q), saturation(p, q, end)


def erf_pieces() -> list[tuple[float, ...]]:
    """One row per power and one column per piece. Piece `i` lies around `i / 8`; the last is 1."""
    pieces = []
    for index in range(ERF_PIECES - 1):
        offset = samples(-0.5 if index else 0, 0.5, 100) / 2**ERF_PIECE_BITS
        y = erf(index / 2**ERF_PIECE_BITS + offset)
        pieces.append(polynomial(offset, y, ERF_PIECE_DEGREE, () if index else (0.0,)))
    pieces.append([1.0] + [0.0] * ERF_PIECE_DEGREE)
    return list(zip(*pieces, strict=True))


def interpolant(curve: Callable[[Any], Any], low: float, high: float, degree: int) -> list[float]:
    with mpmath.workdps(60):
        return [float(c) for c in reversed(mpmath.chebyfit(curve, [low, high], degree + 1))]


def odd_tail(curve: Callable[[Any], Any], end: float, degree: int) -> tuple[float, ...]:
    """P with `curve(x) = x + x^3 P(x^2)` up to `end`."""
    root = mpmath.sqrt
    return tuple(interpolant(lambda s: (curve(root(s)) / root(s) - 1) / s, 0, end**2, degree))


def scaled_erfc(t: Any) -> Any:
    x = ERFC_MIDDLE * (1 + t) / (1 - t)
    return mpmath.erfc(x) * mpmath.exp(x * x)


def precise_fits() -> dict[str, tuple[str, object]]:
    def expm1_tail(degree: int) -> tuple[float, ...]:
        return tuple(interpolant(lambda r: (mpmath.expm1(r) - r) / r**2, -0.3467, 0.3468, degree))

    def cos_tail(s: Any) -> Any:
        return (mpmath.cos(mpmath.sqrt(s)) - 1) / s

    def pi_parts() -> Iterator[float]:
        with mpmath.workdps(60):
            rest = mpmath.pi / 2
            for bits in (29, 59, 89):
                yield (part := float(mpmath.floor(rest * 2**bits) / 2**bits))
                rest -= part
            yield float(rest)

    ends = [(x - ERFC_MIDDLE) / (x + ERFC_MIDDLE) for x in (1, 6)]
    return {
        "EXPM1": (
            "By the bits of a float: (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2",
            {32: expm1_tail(5), 64: expm1_tail(10)},
        ),
        "ATAN": (
            "By the bits of a float: P with atan(x) = x + x^3 P(x^2) for |x| <= 1",
            {32: odd_tail(mpmath.atan, 1, 8), 64: odd_tail(mpmath.atan, 1, 20)},
        ),
        "ATANH_64": ("The same for atanh, up to 3 - sqrt(8)", odd_tail(mpmath.atanh, 0.1716, 6)),
        "SIN_64": ("The same for sin, up to pi / 4", odd_tail(mpmath.sin, 0.7854, 6)),
        "COS_64": ("P with cos(x) = 1 + x^2 P(x^2)", tuple(interpolant(cos_tail, 0, 0.6169, 6))),
        "HALF_PI_PARTS": ("They add up to pi / 2. All but the last have 30 bits", (*pi_parts(),)),
        "ERF_64": (
            "erf(x) / x in powers of x^2 for |x| <= 1",
            tuple(interpolant(lambda s: mpmath.erf(s**0.5) / s**0.5, 0, 1, 12)),
        ),
        "ERFC_64": (
            "m, and erfc(x) exp(x^2) in powers of (x - m) / (x + m) for 1 <= x <= 6",
            (ERFC_MIDDLE, tuple(interpolant(scaled_erfc, ends[0], ends[1], 15))),
        ),
    }


def fits() -> dict[str, tuple[str, object]]:
    r = samples(-0.3467, 0.3467)  # a little over log(2) / 2
    f = samples(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    angle = samples(0, math.pi / 2)
    sine = np.sin(angle) / angle
    sine_terms = minimax(angle[:, None] ** np.arange(2, 10, 2), sine - 1, sine)
    return {
        "EXP": ("exp(r) for |r| <= log(2) / 2", tuple(polynomial(r, np.exp(r), 5, (1.0,)))),
        "LOG": (
            "(log(1 + f) - f) / f^2 for sqrt(1/2) <= 1 + f <= sqrt(2)",
            tuple(polynomial(f, np.log1p(f), 9, (0.0, 1.0))[2:]),
        ),
        "SIN": (
            "sin(r) / r in powers of r^2 for |r| <= pi / 2, in float64",
            (1.0, *map(float, sine_terms)),
        ),
        "TANH": (
            "P, Q and a limit: tanh(x) = x P(x^2) / Q(x^2), which is at least 1 at the limit",
            saturating(np.tanh, 8.0, 4, 4),
        ),
        "ERF": ("The same for erf", saturating(erf, 3.7, 5, 5)),
        "ERF_PIECE_BITS": ("Piece i of erf has its centre at i / 2^bits", ERF_PIECE_BITS),
        "ERF_PIECES": (
            "One row per power of x - centre, one column per piece",
            tuple(erf_pieces()),
        ),
    }


def main() -> None:
    lines = ['"""Generated by tools/fit_vector_math.py. Polynomials start at the lowest power."""']
    for name, (comment, value) in (fits() | precise_fits()).items():
        lines += ["", f"# {comment}", f"{name} = {value!r}"]
    OUTPUT.write_text("\n".join(lines) + "\n")
    subprocess.run([sys.executable, "-m", "ruff", "format", str(OUTPUT)], check=True)


if __name__ == "__main__":
    main()
