"""The template that rotates and rounds rows. `primitives/row_quantization.py` has its oracle."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.frame import KernelFunction, NewTask
from anyshape.backends.cpu.nests import emit_nest
from anyshape.backends.cpu.rows import Row, each_row
from anyshape.backends.llvm.ir import F32, I32, VOID, Function, Value
from anyshape.graph.dtypes import FLOAT32, INT16, UINT8, DType
from anyshape.loops.row_kernels import QuantizeKernel
from anyshape.primitives.linear_quantization import ROUNDER
from anyshape.primitives.row_quantization import (
    LARGEST_NORM,
    NORM_STEPS,
    ROW_UNIT,
    SMALLEST_SCALE,
    UNSIGNED_ZERO,
    largest_level,
)

_LANES = ROW_UNIT  # on every CPU; LLVM splits what is wider than a register
_INFINITY_BITS = 0x7F800000
_WORK_PER_VECTOR = 24


def emit_quantization(kernel: QuantizeKernel, entry: KernelFunction, new_task: NewTask) -> None:
    task, dtype, length = new_task(), kernel.result.dtype, kernel.length
    row = Row.private(task, kernel.private[0], length)
    results = Row(task.pointers[kernel.result], scalars.memory_type(dtype))
    routine = _emit_rotation if dtype == FLOAT32 else partial(_emit_rounding, dtype)
    work = length // _LANES * _WORK_PER_VECTOR
    with each_row(task, entry, kernel.rows, work, length) as (number, sizes):
        emit_nest(task, sizes, kernel.fill, {})
        operands = row.pointer, length, results.after(number * kernel.pitch).pointer
        name = f"rotate_{kernel.rotation}_to_{dtype}"
        task.fn.call_routine(name, VOID, operands, partial(routine, kernel.rotation))


def magnitude_bits(x: Value) -> Value:
    """As integers, magnitudes keep their order, and NaN is above infinity."""
    return x.bits_as(I32) & 0x7FFFFFFF


def _rotate(row: Row, length: Value, size: int, use: Callable[[Value, Value], None]) -> None:
    """Hands each vector of the rotated row to `use`, with its position."""
    fn, strides = row.fn, [1 << n for n in range(size.bit_length() - 1)]
    with fn.loop(0, length, max(size, _LANES)) as first:
        vectors = [row.load(first + n, _LANES) for n in range(0, size, _LANES)]
        for stride in strides:
            if stride < _LANES:
                picks = [lane ^ stride for lane in range(_LANES)]
                signs = fn.vector([-1.0 if lane & stride else 1.0 for lane in range(_LANES)], F32)
                vectors = [fn.multiply_add(x, signs, fn.shuffle(x, x, picks)) for x in vectors]
            else:
                gap = stride // _LANES
                vectors = [
                    vectors[n ^ gap] - x if n & gap else x + vectors[n ^ gap]
                    for n, x in enumerate(vectors)
                ]
        for n, x in enumerate(vectors):
            use(first + n * _LANES, x)


def _emit_rotation(rotation: int, fn: Function) -> None:
    numbers, length, result = fn.parameters
    _rotate(Row(numbers, F32), length, rotation, Row(result, F32).store)


def _emit_rounding(dtype: DType, rotation: int, fn: Function) -> None:
    numbers, length, target = fn.parameters
    row, result = Row(numbers, F32), Row(target, scalars.memory_type(dtype))
    peaks = fn.variable(0, I32.times(_LANES))

    def measure(position: Value, x: Value) -> None:
        if rotation > 1:
            row.store(position, x)
        peaks.set(fn.max(peaks.get(), magnitude_bits(x)))

    _rotate(row, length, rotation, measure)
    bits = fn.reduce("smax", peaks.get())
    is_finite, peak = bits < _INFINITY_BITS, bits.bits_as(F32)
    with fn.when(~is_finite):
        fn.zero(numbers, length * F32.bytes)
    bound = fn.select(is_finite, peak, 0)
    scale = fn.max(bound / largest_level(dtype), SMALLEST_SCALE)
    if dtype == INT16:
        scale = fn.max(scale, _scale_by_norm(row, length, bound))
    inverse = fn.splat(1 / scale, _LANES)
    with fn.loop(0, length, _LANES) as position:
        steps = row.load(position, _LANES) * inverse
        rounded = steps + (float(ROUNDER) + UNSIGNED_ZERO * (dtype == UINT8))
        result.store(position, rounded.bits_as(I32).to(result.element))
    first_lane = fn.vector([1] + [0] * (_LANES - 1), I32).ne(0)
    scales = fn.splat(fn.select(is_finite, scale, peak), _LANES)
    fn.store(result.after(length).pointer, fn.select(first_lane, scales, 0))


def _scale_by_norm(row: Row, length: Value, peak: Value) -> Value:
    fn = row.fn
    step, squares = fn.max(peak / NORM_STEPS, SMALLEST_SCALE), fn.variable(0, I32.times(_LANES))
    inverse = fn.splat(1 / step, _LANES)
    with fn.loop(0, length, _LANES) as position:
        cut = (row.load(position, _LANES) * inverse).to(I32)
        squares.set(squares.get() + cut * cut)
    norm, lost = (
        fn.intrinsic("sqrt", x.to(F32)) for x in (fn.reduce("add", squares.get()), length)
    )
    return (norm + lost) / LARGEST_NORM * step
