"""Row-major strides and index arithmetic on symbolic shapes."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.dims.expr import Size, product, symbols_of, total
from anyshape.dims.facts import Facts
from anyshape.dims.functions import evaluate, recombine

Shape = tuple[Size, ...]

_TYPICAL_SIZE = 64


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
    return evaluate(size, dict.fromkeys(symbols_of(size), _TYPICAL_SIZE))
