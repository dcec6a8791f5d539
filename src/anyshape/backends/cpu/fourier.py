"""The Fourier template: Stockham's FFT, whose passes are chosen by the length at run time.

Real and imaginary parts lie in separate rows. After passes whose radices multiply to `stride`,
a row holds `stride` interleaved transforms that remain to be done. A pass of radix `r` reads the
`r` equal parts of one row and writes another, so the result needs no reordering.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anyshape.backends.cpu.accesses import lanes_below
from anyshape.backends.cpu.frame import KernelFunction, NewTask
from anyshape.backends.cpu.nests import emit_nest
from anyshape.backends.cpu.rows import Row, each_row
from anyshape.backends.llvm.ir import PTR, Function, Operand, Type, Value
from anyshape.loops.row_kernels import RADICES, FourierKernel

_WORK_PER_ELEMENT = 8


@dataclass(frozen=True)
class _Complex:
    real: Value
    imaginary: Value

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: _Complex) -> _Complex:
        fused = self.real.fn.multiply_add
        return _Complex(
            fused(self.real, other.real, -(self.imaginary * other.imaginary)),
            fused(self.real, other.imaginary, self.imaginary * other.real),
        )

    def plus(self, scale: float, other: _Complex) -> _Complex:
        fused = self.real.fn.multiply_add
        return _Complex(
            fused(other.real, scale, self.real), fused(other.imaginary, scale, self.imaginary)
        )

    def turned_by(self, other: _Complex) -> tuple[_Complex, _Complex]:
        """`self - i other` and `self + i other`."""
        return (
            _Complex(self.real + other.imaginary, self.imaginary - other.real),
            _Complex(self.real - other.imaginary, self.imaginary + other.real),
        )


class _Signal(NamedTuple):
    real: Row
    imaginary: Row

    def load(self, position: Operand, lanes: int) -> _Complex:
        return _Complex(*(row.load(position, lanes) for row in self))

    def store(self, position: Operand, z: _Complex, mask: Value | None = None) -> None:
        self.real.store(position, z.real, mask)
        self.imaginary.store(position, z.imaginary, mask)


def emit_fourier(kernel: FourierKernel, entry: KernelFunction, new_task: NewTask) -> None:
    task = new_task()
    fn, rows = task.fn, [Row.private(task, buffer, kernel.length) for buffer in kernel.private]
    element = rows[0].element
    lanes = task.target.lanes(element.bytes)
    spare = [Row.scratch(task, element, kernel.length) for _ in range(2)]
    with fn.when(task.previous < 0):
        emit_nest(task, task.sizes, kernel.roots, {})
    # An inverse transform is a forward one between two exchanges of the parts.
    order = slice(None, None, -1 if kernel.is_inverse else 1)
    pointers = [row.pointer for row in (*rows[:2][order], *spare, *rows[2:])]
    work = kernel.length * _WORK_PER_ELEMENT
    with each_row(task, entry, kernel.rows, work, kernel.count) as (row, sizes):
        emit_nest(task, sizes, kernel.fill, {})
        vector, count = element.times(lanes), sizes(kernel.count)
        real = fn.call_routine(
            f"fourier_{element.suffix}",
            PTR,
            [*pointers, sizes(kernel.length)],
            lambda routine: _emit_passes(routine, vector),
        )
        imaginary = fn.select(real.eq(pointers[0]), pointers[1], pointers[3])
        parts = [Row(real, element), Row(imaginary, element)][order]
        result = Row(task.pointers[kernel.result], element).after(2 * row * count)
        with fn.loop(0, count, lanes) as first:
            pairs = _interleaved([part.load(first, lanes) for part in parts], 1)
            for is_whole in fn.either(first + lanes <= count):
                mask = None if is_whole else lanes_below(2 * (count - first), 2 * lanes)
                result.store(2 * first, pairs, mask)


def _emit_passes(fn: Function, vector: Type) -> None:
    """Takes a signal, a spare one, the roots and the length. Returns the result's real parts."""
    *pointers, length = fn.parameters
    sides, stride = list(map(fn.variable, pointers[:4])), fn.variable(1)

    def signal(real: Value, imaginary: Value) -> _Signal:
        return _Signal(Row(real, vector.scalar), Row(imaginary, vector.scalar))

    def emit_pass(radix: int, known_stride: int | None) -> None:
        now = [side.get() for side in sides]
        signals = signal(*now[:2]), signal(*now[2:]), signal(*pointers[4:])
        if known_stride:
            _pass_across(*signals, length, radix, known_stride, vector.lanes)
        else:
            _pass_along(*signals, length, radix, stride.get(), vector.lanes)
        for side, pointer in zip(sides, now[2:] + now[:2], strict=True):
            side.set(pointer)
        stride.set(stride.get() * radix)

    for radix in (4, 2):
        for narrow in (1, 4):
            if narrow < vector.lanes:
                with fn.when(stride.get().eq(narrow) & (length % (narrow * radix)).eq(0)):
                    emit_pass(radix, narrow)
    for radix in RADICES:
        with fn.forever() as leave:
            leave.unless((length / stride.get() % radix).eq(0))
            emit_pass(radix, None)
    fn.ret(sides[0].get())


def _pass_along(
    source: _Signal,
    target: _Signal,
    roots: _Signal,
    length: Value,
    radix: int,
    stride: Value,
    lanes: int,
) -> None:
    """Each lane has another of the interleaved transforms, so all have the same twiddles."""
    fn, part = length.fn, length / radix
    with fn.loop(0, part, stride, opaque=True) as start:
        twiddles = [
            _Complex(*(fn.splat(row[start * k], lanes) for row in roots)) for k in range(1, radix)
        ]
        with fn.loop(0, stride, lanes, opaque=True) as first:
            inputs = [source.load(start + first + part * k, lanes) for k in range(radix)]
            results = _twiddled(_butterfly(inputs), twiddles)
            for is_whole in fn.either(first + lanes <= stride):
                mask = None if is_whole else lanes_below(stride - first, lanes)
                for k, z in enumerate(results):
                    target.store(start * radix + stride * k + first, z, mask)


def _pass_across(
    source: _Signal,
    target: _Signal,
    roots: _Signal,
    length: Value,
    radix: int,
    stride: int,
    lanes: int,
) -> None:
    """A pass whose stride is below a vector: shuffles put its results in their places."""
    fn, part = length.fn, length / radix
    picks = [lane - lane % stride for lane in range(lanes)]
    with fn.loop(0, part, lanes, opaque=True) as first:
        root = roots.load(first, lanes)
        twiddles = [_Complex(*(fn.shuffle(x, x, picks) for x in (root.real, root.imaginary)))]
        while len(twiddles) < radix - 1:
            twiddles.append(twiddles[-1] * twiddles[0])
        inputs = [source.load(first + part * k, lanes) for k in range(radix)]
        results = _twiddled(_butterfly(inputs), twiddles)
        parts = [z.real for z in results], [z.imaginary for z in results]
        target.store(first * radix, _Complex(*(_interleaved(each, stride) for each in parts)))


def _interleaved(vectors: Sequence[Value], run: int) -> Value:
    """Takes `run` lanes from each of `vectors` in turn."""
    fn = vectors[0].fn
    if len(vectors) == 1:
        return vectors[0]
    even, odd = _interleaved(vectors[::2], run), _interleaved(vectors[1::2], run)
    lanes = even.type.lanes
    runs = (start + side for start in range(0, lanes, run) for side in (0, lanes))
    return fn.shuffle(even, odd, [start + lane for start in runs for lane in range(run)])


def _twiddled(results: list[_Complex], twiddles: Sequence[_Complex]) -> list[_Complex]:
    return [results[0], *(z * w for z, w in zip(results[1:], twiddles, strict=True))]


def _butterfly(z: Sequence[_Complex]) -> list[_Complex]:
    """The transform of 2, 4 or an odd number of elements."""
    radix = len(z)
    if radix == 2:
        return [z[0] + z[1], z[0] - z[1]]
    if radix == 4:
        even, odd = _butterfly(z[::2]), _butterfly(z[1::2])
        second, fourth = even[1].turned_by(odd[1])
        return [even[0] + odd[0], second, even[0] - odd[0], fourth]
    half = range(1, radix // 2 + 1)
    sums, differences = [z[k] + z[-k] for k in half], [z[k] - z[-k] for k in half]
    results = [sum(sums, z[0])] * radix
    zero = z[0].real.fn.constant(0, z[0].real.type)
    for j in half:
        cosines, sines = z[0], _Complex(zero, zero)
        for k, total, difference in zip(half, sums, differences, strict=True):
            angle = 2 * math.pi * (j * k % radix) / radix
            cosines = cosines.plus(math.cos(angle), total)
            sines = sines.plus(math.sin(angle), difference)
        results[j], results[-j] = cosines.turned_by(sines)
    return results
