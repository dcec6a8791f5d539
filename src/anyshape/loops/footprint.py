"""A kernel's operation count and memory traffic, as expressions over its sizes."""

from __future__ import annotations

from collections.abc import Iterable

from anyshape.dims import Size, estimate, floordiv, product, total
from anyshape.loops.kernels import AttentionKernel, Kernel, MatmulKernel, Rows
from anyshape.loops.statements import TaskKernel
from anyshape.loops.terms import Apply, Buffer, Load, axes_of, walk
from anyshape.loops.views import Axis


def _points(axes: Iterable[Axis]) -> Size:
    return product(axis.extent for axis in axes)


def operations(kernel: Kernel) -> Size:
    """Counts the multiplications and additions of a template, or a nest's scalar functions."""
    match kernel:
        case MatmulKernel():
            return 2 * _points((*kernel.batch, kernel.row, kernel.column)) * kernel.inner
        case AttentionKernel():
            scores = _points((*kernel.batch, kernel.row, kernel.key))
            return 2 * scores * (kernel.depth + kernel.column.extent)
        case TaskKernel():
            return 0  # its loops depend on data
    return total(_points(term.axes) for term in walk(kernel.stores) if isinstance(term, Apply))


def traffic(kernel: Kernel) -> Size:
    """Counts the bytes that `kernel` loads and stores. A second pass over a buffer is cached."""
    if isinstance(kernel, TaskKernel):
        return 0
    touched: list[tuple[Buffer, Size]] = [
        (term.buffer, _points(term.axes))
        for term in walk(kernel.stores)
        if isinstance(term, Load) and term.buffer not in kernel.private
    ]
    if isinstance(kernel, MatmulKernel):
        stored_inner = floordiv(kernel.inner, kernel.format.block) * kernel.format.block_elements
        operands = (
            (kernel.a, kernel.row, kernel.inner),
            (kernel.b, kernel.column, stored_inner),
        )
        for rows, axis, length in operands:
            if isinstance(rows, Rows):
                touched.append((rows.buffer, _points({axis, *axes_of([rows.offset])}) * length))
    largest = dict(sorted(touched, key=lambda pair: estimate(pair[1])))
    stored = [(s.buffer, _points(s.axes)) for s in kernel.stores if s.buffer not in kernel.private]
    return total(count * buffer.dtype.itemsize for buffer, count in (*largest.items(), *stored))
