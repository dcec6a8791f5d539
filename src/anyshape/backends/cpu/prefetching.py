"""Prefetches the lines that a template's hook will touch, while other work runs."""

from __future__ import annotations

from collections.abc import Container

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.frame import Task
from anyshape.backends.cpu.panel_readers import LINE_BYTES
from anyshape.backends.llvm.sizes import Sizes
from anyshape.loops import Axis, Buffer, Load, Nest, Store
from anyshape.loops.access import is_plain, linear_in
from anyshape.loops.terms import walk


def prefetch_row(
    task: Task,
    sizes: Sizes,
    hook: Nest,
    axes: tuple[Axis, Axis],
    count: int,
    private: Container[Buffer],
) -> None:
    """Takes `count` elements of the hook's contiguous accesses that vary along both `axes`.

    `sizes` has the row and its first column.
    """
    fn, (row, column) = task.fn, axes
    for term in walk(hook.stores):
        if (
            isinstance(term, Load | Store)
            and term.buffer not in private
            and row in term.axes
            and term.axes <= sizes.values.keys()  # other axes belong to reductions
            and is_plain(term.offset)
            and (along := linear_in(term.offset, column))
            and along[0] == 1
        ):
            element = scalars.memory_type(term.dtype)
            start = fn.at(task.pointers[term.buffer], sizes(term.offset), element)
            for place in range(0, count, LINE_BYTES // element.bytes):
                fn.prefetch(fn.at(start, place, element), level=2, writes=isinstance(term, Store))
