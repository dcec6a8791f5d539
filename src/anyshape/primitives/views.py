"""Views: primitives that only rearrange elements. They fold into the index expressions of loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from anyshape import dims
from anyshape.dims import Condition, Facts, Shape, Size, eq, le, product
from anyshape.graph import Array, TensorType, Value
from anyshape.primitives.base import (
    Fusible,
    Site,
    expect,
    numbers,
    replaced,
    require_same_dtype,
    require_same_shape,
)

if TYPE_CHECKING:
    from anyshape.loops import Term


class View(Fusible):
    is_view = True
    moved_operands = slice(None)


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (x,) = operands
        for size in self.shape:
            facts.require(le(0, size), "a size cannot be negative")
        counts = eq(product(x.shape), product(self.shape))
        facts.require(counts, "a reshape must keep the number of elements")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].reshape(numbers(self.shape))

    def lower(self, site: Site, index: Shape) -> Term:
        source, target = site.operands[0].shape, site.result.shape
        inner = reshaped_index(index, target, source, site.terms.facts)
        # [a, n] to [b, n] needs a == b unless n is 0, where a hoisted load must not run.
        unproved = product(source) != product(target)
        return site.read(0, inner, [product(source) - 1] if unproved else [])


def reshaped_index(index: Shape, shape: Shape, other: Shape, facts: Facts) -> Shape:
    """Where the element at `index` in `shape` is in `other`, which has as many elements."""
    result: list[Size] = []
    for new, old in reshape_groups(other, shape):
        flat = dims.flatten(index[old], dims.dense_strides(shape[old]))
        result += dims.unflatten(flat, other[new], facts)
    return tuple(result)


def reshape_groups(source: Shape, target: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes with equal products: `[b, s, 768]` to `[b*s, 12, 64]` has two."""
    new_ends = {product(target[:end]): end for end in range(len(target) + 1)}
    old_start = new_start = 0
    for old_end in range(1, len(source)):
        if (new_end := new_ends.get(product(source[:old_end]), 0)) > new_start:
            yield slice(old_start, old_end), slice(new_start, new_end)
            old_start, new_start = old_end, new_end
    yield slice(old_start, None), slice(new_start, None)


@dataclass(frozen=True)
class Transpose(View):
    """Axis `i` of the result is axis `order[i]` of the operand."""

    order: tuple[int, ...]

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(sorted(range(len(self.order)), key=self.order.__getitem__))

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (x,) = operands
        valid = sorted(self.order) == list(range(len(x.shape)))
        expect(valid, facts, f"{list(self.order)} does not permute {len(x.shape)} axes")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].transpose(self.order)

    def lower(self, site: Site, index: Shape) -> Term:
        return site.read(0, [index[axis] for axis in self.inverse])


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats axes of size 1, also those whose size turns out to be 1. The rank stays."""

    shape: Shape

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (x,) = operands
        for size, full in zip(x.shape, self.shape, strict=True):
            facts.require(le(0, full), "a size cannot be negative")
            if size not in (1, full) and facts.simplify(dims.bcast(size, full)) != full:
                facts.require(eq(facts.broadcast(size, full), full), "a size must be 1 to repeat")
            elif size not in (1, full) and (isinstance(full, int) or facts.proves(le(2, full))):
                facts.require(
                    Condition(size, "broadcasts with", full), "a size must be 1 to repeat"
                )
        return TensorType(x.dtype, self.shape)

    def evaluate(self, *operands: Array) -> Array:
        return np.broadcast_to(operands[0], numbers(self.shape))

    def lower(self, site: Site, index: Shape) -> Term:
        facts = site.terms.facts
        steps = [
            1 if facts.same(size, full) else facts.simplify(dims.if_zero(size - 1, 0, 1))
            for size, full in zip(site.operands[0].shape, site.result.shape, strict=True)
        ]
        return site.read(0, [i * step for i, step in zip(index, steps, strict=True)])


@dataclass(frozen=True)
class Slice(View):
    """The `count` elements of `axis` at `start`, `start + step`, ..., all of which must exist."""

    axis: int
    start: Size
    count: Size
    step: Size = 1

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(x.dtype, replaced(x.shape, self.axis, self.count))

    def evaluate(self, *operands: Array) -> Array:
        start, count, step = numbers([self.start, self.count, self.step])
        return np.take(operands[0], start + step * np.arange(count), self.axis)

    def lower(self, site: Site, index: Shape) -> Term:
        return site.read(0, replaced(index, self.axis, self.start + index[self.axis] * self.step))


@dataclass(frozen=True)
class Window(View):
    """Sliding windows: `axis` counts them, and a new last axis runs through each.

    Element `k` of window `i` is at `i*stride + k*dilation`, which must exist.
    """

    axis: int
    count: Size
    size: Size
    stride: Size
    dilation: Size

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(x.dtype, (*replaced(x.shape, self.axis, self.count), self.size))

    def evaluate(self, *operands: Array) -> Array:
        count, size, stride, dilation = numbers([self.count, self.size, self.stride, self.dilation])
        places = np.arange(count)[:, None] * stride + np.arange(size) * dilation
        return np.moveaxis(np.take(operands[0], places, self.axis), self.axis + 1, -1)

    def lower(self, site: Site, index: Shape) -> Term:
        place = index[self.axis] * self.stride + index[-1] * self.dilation
        return site.read(0, replaced(index[:-1], self.axis, place))


@dataclass(frozen=True)
class Concat(View):
    """Joins operands along `axis`. Padding is a concatenation with broadcast scalars."""

    axis: int

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        require_same_dtype(facts, operands)
        first = operands[0]
        for other in operands[1:]:
            across = [replaced(x.shape, self.axis, 0) for x in (first, other)]
            expect(len(other.shape) == len(first.shape), facts, "joined tensors must have one rank")
            require_same_shape(facts, across[0], across[1], "the other axes of joined tensors")
        length = dims.total(operand.shape[self.axis] for operand in operands)
        return TensorType(first.dtype, replaced(first.shape, self.axis, length))

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)

    def lower(self, site: Site, index: Shape) -> Term:
        facts, place = site.terms.facts, index[self.axis]
        pieces: list[tuple[list[Size], Term]] = []
        for position, operand in enumerate(site.operands):
            length = operand.shape[self.axis]
            bounds = [place, length - 1 - place]
            # The index is valid, so it is above the first piece's start and below the last's end.
            bounds = bounds[position == 0 : 2 - (position == len(site.operands) - 1)]
            verdicts = [facts.prove(le(0, bound)) for bound in bounds]
            if False not in verdicts:
                when = [bound for bound, known in zip(bounds, verdicts, strict=True) if not known]
                pieces.append((when, site.read(position, replaced(index, self.axis, place), when)))
            place = place - length
        # Where no test holds, the last piece is meant. Padding is the same on both sides.
        result = pieces[-1][1] if pieces else site.terms.literal(0, site.result.dtype)
        for when, piece in reversed([entry for entry in pieces if entry[1] is not result]):
            result = site.terms.choose(when, piece, result)
        return result


@dataclass(frozen=True)
class Copy(Fusible):
    """The operand, stored densely in memory of its own."""

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]

    def lower(self, site: Site, index: Shape) -> Term:
        return site.read(0, index)


def behind_reshapes(value: Value) -> Value:
    """The value whose dense memory also serves as `value`."""
    while isinstance(value.op, Reshape):
        value = value.operands[0]
    return value


def moves_last_axis(x: Value) -> bool:
    """Whether `x` is a transposition whose rows are not rows of its operand."""
    return isinstance(x.op, Transpose) and x.op.order[-1] != x.rank - 1


def viewed_operand(x: Value) -> Value:
    """The operand of the view `x`. Of a concatenation, it is the first that is not padding."""
    return max(x.operands, key=lambda piece: not isinstance(piece.op, Broadcast))


def unbroadcast(x: Value) -> Value:
    return x.operands[0] if isinstance(x.op, Broadcast) else x
