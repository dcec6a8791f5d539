"""Lowerings of complex tensors, each as a pair of real ones, and of Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anyshape import dims
from anyshape.dims import Size
from anyshape.frontends.aten.calls import LOWERINGS, Call, lowers
from anyshape.frontends.aten.operators.pointwise import angle, hypotenuse
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.fourier import transform
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL

# These operators only move or add up the elements of their first argument, so the real and
# imaginary parts are lowered separately.
_LINEAR = frozenset(
    "alias clone contiguous detach lift_fresh_copy _to_copy to resolve_conj view reshape "
    "_unsafe_view flatten unsqueeze squeeze permute transpose t expand repeat slice select split "
    "split_with_sizes chunk unbind cat stack flip roll index index_select gather embedding neg sum "
    "mean diagonal tril triu unfold as_strided cumsum".split()
)


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value


def involves_complex(c: Call, args: Sequence[Any]) -> bool:
    makes = any(dtype is not None and dtype.kind == "c" for dtype in c.dtypes)
    listed = (x for given in args for x in (given if isinstance(given, list) else [given]))
    return makes or any(isinstance(x, Complex) for x in listed)


def takes_complex(op: str, args: Sequence[Any]) -> bool:
    """Whether the lowering of `op` extends to complex operands and results."""
    name = op.partition(".")[0]
    if name == "constant_pad_nd":
        return bool(args[2] == 0)
    is_listed = name in _OWN or name in _LINEAR or name in ("sym_size", "sym_numel")
    return is_listed and op not in ("view.dtype", "div.Tensor_mode", "div.Scalar_mode")


def lower_complex(c: Call, args: Sequence[Any]) -> Any:
    """Lowers a node with complex operands or results. The lowerings see the dtype of one part."""
    name, is_real = c.op.partition(".")[0], c.dtypes[0] is None or c.dtype.kind != "c"
    c = replace(c, dtypes=[d if d is None or is_real else np.finfo(d).dtype for d in c.dtypes])
    if not takes_complex(c.op, args):
        c.unsupported("this use of complex numbers")
    if name in _OWN:
        return _OWN[name](c, *args)
    if name in ("sym_size", "sym_numel"):
        return LOWERINGS[c.op](c, args[0].real, *args[1:])
    first, *rest = args
    given = [_parts(c, x) for x in (first if isinstance(first, list) else [first])]
    real, imaginary = (
        LOWERINGS[c.op](
            c, [x.value for x in side] if isinstance(first, list) else side[0].value, *rest
        )
        for side in zip(*given, strict=True)
    )
    if isinstance(real, list):
        return list(map(Complex, real, imaginary))
    if c.dtype == BOOL:
        return c.b.apply("or", real, imaginary)
    return real if is_real else Complex(real, imaginary)


def _parts(c: Call, x: Any) -> tuple[Formula, Formula]:
    if isinstance(x, Complex):
        return Formula(c.b, c.wide(x.real)), Formula(c.b, c.wide(x.imaginary))
    real = c.wide(x)
    return Formula(c.b, real), Formula(c.b, c.b.full(real.shape, 0, real.dtype))


def _joined(real: Formula, imaginary: Formula) -> Complex:
    return Complex(*real.b.broadcast_together([real.value, imaginary.value]))


@lowers("view_as_complex")
def from_pairs(c: Call, x: Value) -> Complex:
    c.facts.require(dims.eq(x.shape[-1], 2), "a complex number has two parts")
    return Complex(*(c.b.squeeze(c.b.slice(x, -1, part, 1), [-1]) for part in (0, 1)))


@lowers("view_as_real")
def to_pairs(c: Call, z: Complex) -> Value:
    return c.b.concat([c.b.unsqueeze(part, [-1]) for part in (z.real, z.imaginary)], -1)


@lowers("complex")
def from_parts(c: Call, real: Value, imaginary: Value) -> Complex:
    return _joined(Formula(c.b, real), Formula(c.b, imaginary))


@lowers("polar")
def from_polar(c: Call, radius: Value, turn: Value) -> Complex:
    return Complex(*(c.b.mul(radius, c.b.apply(function, turn)) for function in ("cos", "sin")))


@lowers("_conj _conj_physical")
def conjugate(c: Call, z: Complex) -> Complex:
    return Complex(z.real, c.b.apply("neg", z.imaginary))


@lowers("angle")
def phase(c: Call, z: Complex | Value) -> Value:
    real, imaginary = _parts(c, z)
    if not isinstance(z, Complex):  # -0.0 has the angle 0
        return (real < 0).choose(c.wide(math.pi), (real >= 0).choose(0, real)).value
    return angle(c, imaginary.value, real.value)


def _magnitude(c: Call, z: Complex) -> Value:
    return hypotenuse(c, z.real, z.imaginary)


def _exponential(c: Call, z: Complex) -> Complex:
    return from_polar(c, c.b.apply("exp", z.real), z.imaginary)


def _add(c: Call, z: Any, w: Any, alpha: Any) -> Complex:
    if c.op.startswith("rsub"):
        z, w = w, z
    (p, q), (r, s) = _parts(c, z), _parts(c, w if alpha == 1 else _multiply(c, w, alpha))
    return _joined(p + r, q + s) if c.op.startswith("add") else _joined(p - r, q - s)


def _multiply(c: Call, z: Any, w: Any) -> Complex:
    (p, q), (r, s) = _parts(c, z), _parts(c, w)
    if not isinstance(w, Complex):
        return _joined(p * r, q * r)
    return _joined(p * r - q * s, p * s + q * r)


def _divide(c: Call, z: Any, w: Any) -> Complex:
    (p, q), (r, s) = _parts(c, z), _parts(c, w)
    if not isinstance(w, Complex):
        return _joined(p / r, q / r)
    scale = abs(r).max(abs(s))
    r, s = r / scale, s / scale
    size = (r * r + s * s) * scale
    return _joined((p * r + q * s) / size, (q * r - p * s) / size)


@lowers("_fft_r2c _fft_c2c _fft_c2r")
def fourier(c: Call, x: Complex | Value, axes: Sequence[int], scaling: int, option: Any) -> Any:
    """`option` is `onesided` for r2c, `forward` for c2c, and the last axis's size for c2r."""
    b, to_real = c.b, c.op.endswith("r")
    z = to_pairs(c, x) if isinstance(x, Complex) else b.unsqueeze(x, [-1])
    is_inverse = to_real or (c.op.endswith("c2c") and not option)
    is_one_sided = to_real or (c.op.endswith("r2c") and option)
    count: Size = 1
    for axis in axes if to_real else reversed(axes):
        halves = is_one_sided and axis == axes[-1]
        period = option if to_real and halves else z.shape[axis]
        z = b.moveaxis(transform(b, b.moveaxis(z, axis, -2), period, is_inverse, halves), -2, axis)
        count *= period
    # An inverse transform has divided by the count already.
    exponent = is_inverse - scaling / 2
    z = b.mul(z, b.apply("pow", c.tensor(count, z.dtype), exponent)) if exponent else z
    return b.squeeze(z, [-1]) if to_real else from_pairs(c, z)


_OWN: dict[str, Callable[..., Any]] = {
    "view_as_complex": from_pairs, "view_as_real": to_pairs, "complex": from_parts,
    "polar": from_polar, "_conj": conjugate, "_conj_physical": conjugate, "angle": phase,
    "abs": _magnitude, "exp": _exponential, "add": _add, "sub": _add, "rsub": _add,
    "mul": _multiply, "div": _divide, "_fft_r2c": fourier, "_fft_c2c": fourier, "_fft_c2r": fourier,
}  # fmt: skip
