"""The scan template. Totals stay in registers, as float64 for floats, so that they do not drift."""

from __future__ import annotations

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.accesses import lanes_below
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.nests import emit_nest
from anyshape.backends.cpu.points import Span
from anyshape.backends.cpu.rows import Row, each_row
from anyshape.backends.llvm.ir import Value
from anyshape.backends.llvm.sizes import Sizes
from anyshape.graph.dtypes import FLOAT64, is_float
from anyshape.loops import Load
from anyshape.loops.access import is_plain, linear_in
from anyshape.loops.functions import REDUCTIONS, identity_of
from anyshape.loops.row_kernels import ScanKernel
from anyshape.loops.terms import axes_of

_TILE_ELEMENTS = 4096
_WORK_PER_STEP = 4


def emit_scan(kernel: ScanKernel, entry: KernelFunction, new_task: NewTask) -> None:
    task, (buffer,), column = new_task(), kernel.private, kernel.column
    fn, dtype, columns = task.fn, buffer.dtype, column.extent if column else 1
    rounds = is_float(dtype) and kernel.kind in ("sum", "prod")
    wide = FLOAT64 if rounds else dtype
    lanes = task.target.lanes(4) if column else 0
    if column and isinstance(columns, int):
        lanes = min(lanes, 1 << (columns - 1).bit_length())
    # Only -0.0 leaves every first element as it is.
    identity = -0.0 if rounds and kernel.kind == "sum" else identity_of(kernel.kind, dtype)
    tile = Row.private(task, buffer, _TILE_ELEMENTS)
    carried = Row.scratch(task, scalars.memory_type(wide), kernel.pitch)
    work = kernel.step.extent * (kernel.pitch + _WORK_PER_STEP)
    with each_row(task, entry, kernel.rows, work, kernel.step.extent) as (row, sizes):
        length, pitch, stride = map(sizes, (kernel.step.extent, kernel.pitch, columns))
        blocks = kernel.rows[-1]
        left = sizes.values[blocks] * pitch
        width, steps = fn.min(pitch, stride - left), _TILE_ELEMENTS / pitch
        result = Row(task.pointers[kernel.result], tile.element)
        result = result.after(row / sizes(blocks.extent) * length * stride + left)
        with fn.loop(0, length, steps) as top:
            bottom = fn.min(top + steps, length)
            source, source_stride = _elements(
                kernel, task, sizes, tile, Span(top, bottom), Span(left, left + width)
            )
            with fn.loop(0, width, max(lanes, 1)) as first:
                is_whole = not lanes or (isinstance(columns, int) and columns % lanes == 0)
                mask = None if is_whole else lanes_below(width - first, lanes)
                before = scalars.from_memory(carried.load(first, lanes), wide)
                total = fn.variable(fn.select(top > 0, before, identity))
                runs: list[tuple[Value, Value, Value | None]] = [(top, bottom, mask)]
                if mask is not None:  # the next steps overwrite what a narrow one stores too much
                    is_full, overlapped = (
                        first + lanes <= width,
                        fn.select(stride <= lanes, length - lanes, 0),
                    )
                    middle = fn.select(is_full, bottom, fn.min(fn.max(overlapped, top), bottom))
                    runs = [(top, middle, None), (middle, bottom, mask)]
                for start, stop, stored_lanes in runs:
                    with fn.loop(start, stop) as step:
                        stored = source.load((step - top) * source_stride + first, lanes, mask)
                        element = scalars.from_memory(stored, dtype).to(total.type)
                        total.set(scalars.apply(REDUCTIONS[kernel.kind], total.get(), element))
                        rounded = scalars.to_memory(
                            total.get().to(scalars.register_type(dtype)), dtype
                        )
                        result.store(step * stride + first, rounded, stored_lanes)
                carried.store(first, scalars.to_memory(total.get(), wide))


def _elements(
    kernel: ScanKernel, task: Task, sizes: Sizes, tile: Row, steps: Span, columns: Span
) -> tuple[Row, Value]:
    """The first of these elements, and the stride of a step. They are copied only if computed."""
    (store,), column = kernel.fill.stores, kernel.column
    (load,) = store.operands
    if isinstance(load, Load) and not load.when and is_plain(load.offset):
        along, across = (
            linear_in(load.offset, kernel.step),
            column and linear_in(load.offset, column),
        )
        if along and not axes_of(along[:1]) and (not column or (across and across[0] == 1)):
            corner = sizes.inner()
            corner.values[kernel.step] = steps.start
            if column:
                corner.values[column] = columns.start
            first = Row(task.pointers[load.buffer], tile.element).after(corner(load.offset))
            return first, sizes(along[0])
    spans, pitch = {kernel.step: steps}, sizes(kernel.pitch)
    if column and kernel.pitch != column.extent:
        spans[column] = columns
    task.pointers[store.buffer] = tile.after(-(steps.start * pitch + columns.start)).pointer
    emit_nest(task, sizes, kernel.fill, spans)
    return tile, pitch
