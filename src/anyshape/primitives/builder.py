"""The graph builder: NumPy-like operations over the primitives, for front ends and passes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from anyshape import dims
from anyshape.dims import Expr, Facts, Shape, Size, le
from anyshape.errors import ModelError, UnsupportedError
from anyshape.graph import Array, DType, Value
from anyshape.graph.dtypes import BOOL, INT32, INT64, is_float, widened
from anyshape.primitives.base import (
    DataError,
    Fusible,
    expect,
    is_finite_fraction,
    is_fraction,
    numbers,
    replaced,
    require_same_dtype,
)
from anyshape.primitives.control import Control, Item
from anyshape.primitives.emitter import Emitter
from anyshape.primitives.indexing import Gather, Scatter, Take, valid_positions
from anyshape.primitives.linear_quantization import LinearDequantize, LinearQuantize
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Bitcast, Cast, Elementwise, as_sizes
from anyshape.primitives.reductions import Cumulative, Reduce
from anyshape.primitives.selection import ArgSort
from anyshape.primitives.sources import SMALL_CONSTANT, Iota
from anyshape.primitives.views import Broadcast, Concat, Reshape, Slice, Transpose, View, Window

# A number or size takes the dtype of the tensors beside it.
Operand: TypeAlias = "Value | Size | float"

# How far `items` follows the arithmetic behind data-dependent sizes.
_MOST_STEPS = 8
_MOST_ELEMENTS = 16
_FOLLOWED = frozenset(map(Elementwise, ("add", "sub", "mul", "neg", "min", "max", "eq", "select")))


def _is_short(x: Value) -> bool:
    """Whether `x` could be a list of sizes."""
    fixed = all(isinstance(size, int) for size in x.shape)
    return fixed and x.dtype in (BOOL, INT32, INT64) and x.count in range(_MOST_ELEMENTS + 1)


class GraphBuilder(Emitter):
    """Builds a graph. Axes may be negative, and elementwise operands broadcast as in NumPy."""

    def __init__(self, facts: Facts, parent: Emitter | None = None) -> None:
        super().__init__(facts, parent)
        self._items: dict[Value, Size] = {}

    def axis(self, axis: int, rank: int) -> int:
        expect(-rank <= axis < rank, self.facts, f"there is no axis {axis} in rank {rank}")
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int) -> tuple[int, ...]:
        """`axes` in canonical form: non-negative, ascending and without repeats."""
        return tuple(sorted({self.axis(axis, rank) for axis in axes}))

    def shape_of(self, x: Value) -> Shape:
        """The shape of `x`, simplified with the current facts."""
        return tuple(map(self.facts.simplify, x.shape))

    # Sources

    def scalar(self, number: Operand, dtype: DType) -> Value:
        if isinstance(number, Value):
            return number
        if isinstance(number, Expr):
            return self.cast(self.sizes(number), dtype)
        with np.errstate(over="ignore"):
            return self.constant(np.asarray(number).astype(dtype))

    def as_data(self, x: Value) -> Value:
        """`x`, kept out of the code if it is a constant: layers that differ in it share kernels."""
        return x if x.constant is None else self.constant(x.constant, is_data=True)

    def full(self, shape: Sequence[Size], number: Operand, dtype: DType) -> Value:
        return self.broadcast_to(self.scalar(number, dtype), shape)

    def iota(self, count: Size, axis: int = 0, rank: int = 1) -> Value:
        """`0, 1, ..., count - 1` along `axis` of a tensor whose other axes have size 1."""
        return self.reshape(self.emit(Iota(count)), replaced((1,) * rank, axis % rank, count))

    # Sizes from tensors

    def item(self, x: Value, lower: Size | None = None, upper: Size | None = None) -> Size:
        """The one element of an integer or boolean tensor. The bounds are trusted, not checked."""
        if x.contents is None and (size := self._known_item(x)) is not None:
            return self.facts.simplify(size)
        scalar = self.reshape(x, ())
        if scalar.contents is not None:
            return self.items(scalar)[0]
        scalar = self.cast(scalar, INT64)
        if (size := self._known_item(scalar)) is None:
            symbol = self.facts.fresh(*((0, 1) if x.dtype == BOOL else (lower, upper)))
            self.emit_control(Item((), (symbol,)), scalar)
            size = self._items[x] = symbol.size
        return self.facts.simplify(size)

    def emit_control(self, op: Control, *operands: Value) -> tuple[Value, ...]:
        if isinstance(op, Item):  # so that a pass, too, finds what its graph has already read
            self._items[operands[0]] = op.learned[0].size
        return super().emit_control(op, *operands)

    def _known_item(self, x: Value) -> Size | None:
        builders = (b for b in self.lineage() if isinstance(b, GraphBuilder))
        return next((b._items[x] for b in builders if x in b._items), None)

    def items(self, x: Value) -> list[Size]:
        """The elements of a small integer tensor, read at run time only where they must be."""
        count = self.facts.simplify(x.count)
        fixed = isinstance(count, int) and count <= SMALL_CONSTANT
        if not fixed:
            what = f"a list of sizes must have a short, fixed length, not {count}"
            raise UnsupportedError(f"{self.facts.origin}: {what}")
        return [self.facts.simplify(size) for size in as_sizes(self._elements(x, _MOST_STEPS)).flat]

    def _elements(self, x: Value, steps: int) -> Array:
        """Follows the arithmetic behind `x`, so that sizes read from one tensor stay related."""
        if x.contents is not None:
            return x.contents
        op = x.op
        plain = isinstance(op, Fusible) and op.map_sizes(lambda _: 0) is op
        follows = isinstance(op, View | Cast | Gather) or op in _FOLLOWED
        if steps and plain and follows and all(map(_is_short, (x, *x.operands))):
            assert isinstance(op, Fusible)
            moved = x.operands[:1] if isinstance(op, Gather) else x.operands
            if all(operand.constant is not None for operand in x.operands[len(moved) :]):
                arrays = [self._elements(operand, steps - 1) for operand in x.operands]
                types = [operand.type for operand in x.operands]
                with contextlib.suppress(DataError):
                    if (sizes := op.evaluate_sizes(self.facts, types, *arrays)) is not None:
                        return np.asarray(sizes, object)
        (count,) = numbers([self.facts.simplify(x.count)])
        flat = self.reshape(x, (count,)) if count > 1 else x
        read = [self.item(self.slice(flat, 0, i, 1) if count > 1 else x) for i in range(count)]
        return np.array(read, object).reshape(numbers(x.shape) if _is_short(x) else -1)

    # Elementwise

    def apply(self, function: str, *operands: Operand) -> Value:
        """Applies one of `loops.functions.FUNCTIONS` elementwise."""
        typed = operands[1:] if function == "select" else operands
        dtype = next((x.dtype for x in typed if isinstance(x, Value)), None)
        if dtype is None:
            reason = f"{function} needs a tensor, to tell the dtype of a fraction"
            expect(not any(map(is_fraction, typed)), self.facts, reason)
            dtype = INT64
        elif not is_float(dtype) and (lost := [x for x in typed if is_finite_fraction(x)]):
            expect(False, self.facts, f"{lost[0]} would be truncated to {dtype}: cast the tensor")
        tensors = [self.scalar(operand, dtype) for operand in operands]
        return self.emit(Elementwise(function), *self.broadcast_together(tensors))

    def add(self, a: Operand, b: Operand) -> Value:
        return self.apply("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.apply("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.apply("mul", a, b)

    def div(self, a: Operand, b: Operand) -> Value:
        return self.apply("div", a, b)

    def where(self, test: Value, then: Operand, otherwise: Operand) -> Value:
        return self.apply("select", test, then, otherwise)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(Cast(dtype), x)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(Bitcast(dtype), x)

    def quantize(self, steps: Value, zero: Operand, dtype: DType) -> Value:
        """Rounds float32 `steps` to bytes, around the zero point."""
        zero = self.cast(self.scalar(zero, INT32), INT32)
        return self.emit(LinearQuantize(dtype), *self.broadcast_together([steps, zero]))

    def dequantize(self, q: Value, zero: Operand, scale: Value) -> Value:
        zero = self.cast(self.scalar(zero, INT32), INT32)
        return self.emit(LinearDequantize(), *self.broadcast_together([q, zero, scale]))

    # Views

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """`x` with a new shape. Sizes are meant as given: neither 0 nor -1 is special."""
        shape = tuple(map(self.facts.simplify, shape))
        while isinstance(x.op, Reshape) and shape != self.shape_of(x):
            x = x.operands[0]
        return x if shape == self.shape_of(x) else self.emit(Reshape(shape), x)

    def unsqueeze(self, x: Value, axes: Sequence[int]) -> Value:
        """Inserts axes of size 1. `axes` are positions in the result."""
        rank = x.rank + len(axes)
        new, old = self.axes(axes, rank), iter(x.shape)
        expect(len(new) == len(axes), self.facts, f"the axes {list(axes)} repeat")
        return self.reshape(x, [1 if axis in new else next(old) for axis in range(rank)])

    def squeeze(self, x: Value, axes: Sequence[int]) -> Value:
        gone = self.axes(axes, x.rank)
        for axis in gone:
            self.facts.require(dims.eq(x.shape[axis], 1), "a squeezed axis must have size 1")
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        op = Transpose(tuple(self.axis(axis, x.rank) for axis in order))
        op.infer(self.facts, x.type)
        if isinstance(inner := x.op, Transpose):
            x, op = x.operands[0], Transpose(tuple(inner.order[axis] for axis in op.order))
        return x if op.order == tuple(range(x.rank)) else self.emit(op, x)

    def moveaxis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        order.insert(self.axis(destination, x.rank), order.pop(self.axis(source, x.rank)))
        return self.transpose(x, order)

    def broadcast_shapes(self, *shapes: Sequence[Size]) -> Shape:
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
        result = [functools.reduce(self.facts.broadcast, column) for column in columns]
        return tuple(map(self.facts.simplify, result))

    def broadcast_to(self, x: Value, shape: Sequence[Size]) -> Value:
        """Broadcasts `x` to `shape`. Each size of `x` must be 1 or the one in `shape`."""
        expect(x.rank <= len(shape), self.facts, f"cannot broadcast rank {x.rank} to {len(shape)}")
        x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        shape = tuple(map(self.facts.simplify, shape))
        return x if shape == self.shape_of(x) else self.emit(Broadcast(shape), x)

    def broadcast_together(self, tensors: Sequence[Value]) -> list[Value]:
        if all(x.shape == tensors[0].shape for x in tensors):
            return list(tensors)
        shape = self.broadcast_shapes(*(x.shape for x in tensors))
        return [self.broadcast_to(x, shape) for x in tensors]

    def slice(self, x: Value, axis: int, start: Size, count: Size, step: Size = 1) -> Value:
        """`count` elements along `axis`, unclamped: the caller must require that all exist."""
        axis = self.axis(axis, x.rank)
        if start == 0 and step == 1 and self.facts.same(count, x.shape[axis]):
            return x
        return self.emit(Slice(axis, start, count, step), x)

    def flip(self, x: Value, axis: int) -> Value:
        size = x.shape[self.axis(axis, x.rank)]
        return self.slice(x, axis, size - 1, size, -1)

    def window(
        self, x: Value, axis: int, size: Size, stride: Size = 1, dilation: Size = 1
    ) -> Value:
        """The sliding windows, at least one: `axis` counts them, a new last axis runs in each."""
        axis = self.axis(axis, x.rank)
        room = x.shape[axis] - (size - 1) * dilation - 1
        self.facts.require(le(0, room), "a window must fit in its padded axis")
        return self.emit(Window(axis, dims.floordiv(room, stride) + 1, size, stride, dilation), x)

    def concat(self, tensors: Sequence[Value], axis: int) -> Value:
        op = Concat(self.axis(axis, tensors[0].rank))
        op.infer(self.facts, *(x.type for x in tensors))
        kept = [x for x in tensors if self.shape_of(x)[op.axis] != 0] or tensors[:1]
        return kept[0] if len(kept) == 1 else self.emit(op, *kept)

    def pad(self, x: Value, axis: int, before: Size, after: Size, fill: Operand = 0) -> Value:
        """Adds `fill` on both sides of `axis`. Neither count may be negative."""
        axis = self.axis(axis, x.rank)
        if before == 0 and after == 0:
            return x
        low, high = (self.full(replaced(x.shape, axis, n), fill, x.dtype) for n in (before, after))
        return self.concat([low, x, high], axis)

    # Indexing

    def gather(self, params: Value, indices: Value, axis: int = 0, batch_dims: int = 0) -> Value:
        """TensorFlow's GatherV2, with negative indices as in ONNX."""
        if params.rank == 0:
            params = self.reshape(params, (1,))
        axis = self.axis(axis, params.rank)
        shared = batch_dims + indices.rank if batch_dims < 0 else batch_dims
        valid = 0 <= shared <= min(axis, indices.rank)
        expect(
            valid,
            self.facts,
            f"batch_dims {batch_dims} must be within the indices' rank {indices.rank} "
            f"and at most the axis {axis}",
        )
        if params.is_static and indices.constant is not None:  # init would fail, in any branch
            try:
                valid_positions(indices.constant, *numbers([params.shape[axis]]))
            except DataError as error:
                raise ModelError(f"{self.facts.origin}: {error}") from None
        return self.emit(Gather(axis, shared), params, indices)

    def take(self, x: Value, indices: Sequence[Value]) -> Value:
        """`x[i, j, ...]`: one index tensor per axis. Pass an axis through with `iota`."""
        return self.emit(Take(), x, *self.broadcast_together(indices))

    def scatter(
        self,
        x: Value,
        indices: Sequence[Value],
        updates: Value,
        combine: str | None = None,
        precise: bool = False,
    ) -> Value:
        """`x` after `x[i, j, ...] = updates`, or after combining by add, mul, max or min."""
        spread = [self.broadcast_to(index, updates.shape) for index in indices]
        return self.emit(Scatter(combine, precise), x, updates, *spread)

    # Reductions and matmul

    def reduce(self, kind: str, x: Value, axes: Sequence[int], keepdims: bool = True) -> Value:
        """Reduces `axes` by one of `loops.functions.REDUCTIONS`."""
        axes = self.axes(axes, x.rank)
        reduced = self.emit(Reduce(kind, axes), x) if axes else x
        return reduced if keepdims else self.squeeze(reduced, axes)

    def mean(self, x: Value, axes: Sequence[int], keepdims: bool = True) -> Value:
        count = dims.product(x.shape[axis] for axis in self.axes(axes, x.rank))
        total = self.reduce("sum", self.cast(x, widened(x.dtype)), axes, keepdims)
        return self.cast(self.div(total, count), x.dtype)

    def softmax(self, x: Value, axes: Sequence[int]) -> Value:
        # A NaN reaches the whole row through the sum, so the maximum need not carry it.
        weights = self.apply("exp", self.sub(x, self.reduce("max_number", x, axes)))
        return self.mul(weights, self.div(1, self.reduce("sum", weights, axes)))

    def log_of_total(self, shifted: Value, weights: Value, axes: Sequence[int]) -> Value:
        """`log(sum(weights))`, where `weights` is `exp(shifted)` and `shifted` has maximum 0."""
        # The peak's weight of 1 is kept apart, or it would swallow a small sum of the others.
        below = self.apply("lt", shifted, 0)
        others = self.reduce("sum", self.where(below, weights, 0), axes)
        peaks = self.reduce("sum", self.where(below, 0, weights), axes)
        return self.apply("log1p", self.add(others, self.sub(peaks, 1)))

    def cumulative(self, kind: str, x: Value, axis: int) -> Value:
        wide = self.cast(x, widened(x.dtype))
        return self.cast(self.emit(Cumulative(kind, self.axis(axis, x.rank)), wide), x.dtype)

    def argsort(
        self, x: Value, axis: int, count: Size | None = None, descending: bool = False
    ) -> Value:
        """The indices of the first `count` elements in stable sorted order. NaN is the largest."""
        keys = self.moveaxis(self.sort_keys(x, descending), axis, -1)
        order = self.emit(ArgSort(keys.shape[-1] if count is None else count), keys)
        return self.moveaxis(order, -1, axis)

    def sort_keys(self, x: Value, descending: bool = False) -> Value:
        """int32 or int64 keys whose ascending order is the wanted order of `x`."""
        dtype = INT64 if x.dtype.itemsize == 8 else INT32
        limits = np.iinfo(dtype)
        if is_float(x.dtype):
            bits = self.bitcast(self.cast(x, widened(x.dtype)), dtype)
            signed = self.where(self.apply("lt", bits, 0), self.sub(limits.min, bits), bits)
            keys = self.where(self.apply("ne", x, x), limits.max, signed)
        elif x.dtype.kind == "u" and x.dtype.itemsize == dtype.itemsize:
            keys = self.apply("bit_xor", self.cast(x, dtype), limits.min)
        else:
            keys = self.cast(x, dtype)
        return self.apply("bit_xor", keys, -1) if descending else keys

    def matmul(self, a: Value, b: Value, widens: bool = False) -> Value:
        """NumPy's `matmul`. If it `widens`, 16-bit floats give their sums unrounded, in float32."""
        expect(a.rank > 0 and b.rank > 0, self.facts, "a matrix product cannot take scalars")
        if a.rank == 1:
            row = self.matmul(self.unsqueeze(a, [0]), b, widens)
            return self.squeeze(row, [-2 if b.rank > 1 else -1])
        if b.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, [1]), widens), [-1])
        require_same_dtype(self.facts, [a.type, b.type])
        batch = self.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        dtype = widened(a.dtype) if widens else a.dtype

        def multiply(*operands: Value) -> Value:
            return self.emit(MatMul(), *(self.cast(x, dtype) for x in operands))

        if all(size == 1 for size in b.shape[:-2]):  # one right matrix: the batch becomes rows
            rows = self.reshape(a, (dims.product(a.shape[:-1]), a.shape[-1]))
            result = multiply(rows, self.reshape(b, b.shape[-2:]))
            return self.reshape(result, (*batch, a.shape[-2], b.shape[-1]))
        return multiply(*(self.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)))
