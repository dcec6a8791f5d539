"""Row-major strides and index arithmetic on symbolic shapes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

from anyshape.dims.expr import Atom, Call, Size, product, total
from anyshape.dims.facts import Facts
from anyshape.dims.functions import FUNCTIONS, recombine

Shape = tuple[Size, ...]

_TYPICAL_SIZE = 64
_estimates: weakref.WeakKeyDictionary[Atom, int] = weakref.WeakKeyDictionary()


def dense_strides(shape: Sequence[Size]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    return recombine(total(i * stride for i, stride in zip(index, strides, strict=True)))


def unflatten(flat: Size, shape: Sequence[Size], facts: Facts) -> Shape:
    index: list[Size] = []
    for size in reversed(shape[1:]):
        flat, position = facts.divide(flat, size)
        index.append(position)
    return (flat, *reversed(index)) if shape else ()


def estimate(size: Size) -> int:
    """A guess at a typical value of `size`. It may guide cost decisions, never results."""
    if isinstance(size, int):
        return size
    return sum(math.prod(map(_typical, atoms), start=factor) for atoms, factor in size.terms)


def _typical(atom: Atom) -> int:
    if not isinstance(atom, Call):
        return _TYPICAL_SIZE
    if atom not in _estimates:
        _estimates[atom] = estimate(FUNCTIONS[atom.function](*map(estimate, atom.args)))
    return _estimates[atom]
