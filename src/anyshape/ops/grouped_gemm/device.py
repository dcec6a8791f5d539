"""The Triton kernels of grouped GEMM. The host never reads the group sizes.

One program cuts the groups into blocks of rows. The matmul is launched for as many blocks as
there can be, and each program looks up its own.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyshape import kit
from anyshape.backends.triton.matmul import banded, dot
from anyshape.backends.triton.scalars import fold
from anyshape.backends.triton.values import F32, I32, I64, Value, Variable
from anyshape.dims import Size
from anyshape.kit.device_kernel import DeviceKernel, Program
from anyshape.ops.grouped_gemm.row_blocks import NEGATIVE_SIZE, UNKNOWN_GROUP
from anyshape.ops.routing.modes import ENDS, PAIRS, SIZES
from anyshape.primitives.control import WrittenKernel
from anyshape.primitives.views import Transpose
from anyshape.tiling.blocks import SMALLEST_SIDE, MatmulBlock, matmul_blocks

_ENTRIES_AT_ONCE = 256
_FEW_ROWS = 24  # up to this mean number of rows per group, reading the weights dominates


def write_grouped_matmul(k: DeviceKernel, call: kit.Call) -> None:
    matmul = _GroupedMatmul(k, call)
    element_bytes, (groups, *sides) = call.x.dtype.itemsize, call.weight.shape
    excess = call.x.shape[0] - _FEW_ROWS * groups
    for multiple, is_aligned in k.alignments(element_bytes, *sides):
        choices = matmul_blocks(k.device, element_bytes, is_aligned=multiple > 1)
        flat = choices[-1]._replace(rows=SMALLEST_SIDE, columns=64)
        for block, has_such_rows in ((choices[0], excess - 1), (flat, -excess)):
            matmul.cut(block.rows, [*is_aligned, has_such_rows])
            matmul.multiply(block, multiple, [*is_aligned, has_such_rows])


class _GroupedMatmul:
    def __init__(self, k: DeviceKernel, call: kit.Call) -> None:
        self.k, self.call, self.entries = k, call, call.group_list.shape[0]
        self.is_transposed = call.weight.op == Transpose((0, 2, 1))
        self.weight = k.reads(call.weight.operands[0] if self.is_transposed else call.weight)
        self.x, self.listed = k.reads(call.x), k.reads(call.group_list)
        self.bias = call.bias and k.reads(call.bias)
        # For each entry: its group, the end of its rows, the end of its blocks.
        self.groups, self.ends, self.block_ends = (
            k.workspace(np.int64, self.entries) for _ in range(3)
        )
        # A call waits for a kernel that can fail. Routing's counts, the only int64 that a kernel
        # with routines of its own gives, are never negative.
        is_counted = isinstance(call.group_list.op, WrittenKernel) and self.listed.dtype == np.int64
        is_valid = is_counted and call.group_list_type == SIZES
        self.negative = None if is_valid else k.failure(NEGATIVE_SIZE)
        self.unknown = k.failure(UNKNOWN_GROUP) if call.group_list_type == PAIRS else None

    def _entry(self, p: Program, entry: Value, is_there: Value, zeros: Variable) -> list[Value]:
        """An entry's group and size. The size is 0 if it is bad or past the end of the list."""
        call, kind = self.call, self.call.group_list_type
        size = p.load(self.listed, entry * 2 + 1 if kind == PAIRS else entry, is_there).to(I64)
        group = entry
        if kind == ENDS:
            size -= p.load(self.listed, entry - 1, is_there & (entry > 0)).to(I64)
        elif self.unknown:
            is_zero = size.eq(0).to(I32)
            is_there &= (p.running_sum(is_zero) + zeros.get()).eq(0)
            zeros.set(zeros.get() + fold("sum", is_zero))
            named = p.load(self.listed, entry * 2, is_there).to(I64)
            group = named - p.long(call.expert_start)
            is_known = (group >= 0) & (group < p.long(call.weight.shape[0]))
            p.report(self.unknown, is_there & (size > 0) & ~is_known, named)
            size = p.fn.where(is_known | (size < 0), size, 0)
        if self.negative:
            p.report(self.negative, is_there & (size < 0), size)
        return [group, p.fn.where(is_there & (size > 0), size, 0)]

    def cut(self, height: int, when: Sequence[Size]) -> None:
        with self.k.routine("group_blocks", 1, when) as p, p.grid(1):
            fn, rows = p.fn, p.long(self.call.x.shape[0])
            taken, blocks, zeros = (Variable(fn.constant(0, type)) for type in (I64, I64, I32))
            with p.steps(p.long(self.entries), _ENTRIES_AT_ONCE) as (entry, is_there):
                group, size = self._entry(p, entry, is_there, zeros)
                size = fn.map("tl.minimum", size, rows)  # so that no sum overflows
                wanted = p.running_sum(size) + taken.get()
                first, end = (fn.map("tl.minimum", x, rows) for x in (wanted - size, wanted))
                count = (end - first + (height - 1)) // height
                p.store(self.groups, entry, group, is_there)
                p.store(self.ends, entry, end, is_there)
                p.store(self.block_ends, entry, p.running_sum(count) + blocks.get(), is_there)
                taken.set(taken.get() + fold("sum", size))
                blocks.set(blocks.get() + fold("sum", count))

    def _look_up(self, p: Program, block: Value, height: int) -> list[Value]:
        """The block's group, its first row, and the end of its group, which is 0 past the last."""
        entries, earlier = p.long(self.entries), Variable(p.fn.constant(0, I32))
        with p.steps(entries, _ENTRIES_AT_ONCE) as (other, is_there):
            is_earlier = is_there & (p.load(self.block_ends, other, is_there) <= block)
            earlier.set(earlier.get() + fold("sum", is_earlier.to(I32), whole=True))
        entry = earlier.get().to(I64)
        group, end = (p.load(table, entry, entry < entries) for table in (self.groups, self.ends))
        first, before = (p.load(t, entry - 1, entry > 0) for t in (self.ends, self.block_ends))
        return [group, first + (block - before) * height, end]

    def multiply(self, block: MatmulBlock, multiple: int, when: Sequence[Size]) -> None:
        rows, (_, inner, columns) = self.call.x.shape[0], self.call.weight.shape
        down = kit.floordiv(rows, block.rows) + kit.minimum(self.entries + 1, rows)
        across = kit.ceildiv(columns, block.columns)
        tuning = {"warps": block.warps, "stages": block.stages, "contracts": True}
        with (
            self.k.routine("grouped_matmul", 2, when, **tuning) as p,
            p.program(down * across) as number,
        ):
            top, left = banded(number, p.size(down, I32), p.size(across, I32))
            group, first, end = self._look_up(p, top.to(I64), block.rows)
            row = p.line(block.rows, 0) + first
            column = p.line(block.columns, 1) + left.to(I64) * block.columns
            depth, width = p.long(inner, multiple), p.long(columns, multiple)
            with p.fn.when(first < end):
                self._block(p, block, group, row, row < end, column, depth, width)
            with p.fn.when(end.eq(0) & (first < p.long(rows))):  # rows of no group are zero
                is_inside = (row < p.long(rows)) & (column < width)
                p.store(self.k.results[0], row * width + column, 0, is_inside)

    def _block(
        self,
        p: Program,
        block: MatmulBlock,
        group: Value,
        row: Value,
        is_row: Value,
        column: Value,
        depth: Value,
        width: Value,
    ) -> None:
        fn, is_column = p.fn, column < width
        rows = p.writer.pointers[self.x] + row * depth
        matrix = p.writer.pointers[self.weight] + group * depth * width
        columns = matrix + (column * depth if self.is_transposed else column)
        total = Variable(fn.constant(0, F32, (block.rows, block.columns)))
        with fn.loop(0, ((depth + (block.inner - 1)) // block.inner).to(I32)) as step:
            along, down = (p.line(block.inner, d) + step.to(I64) * block.inner for d in (1, 0))
            a = fn.load(rows + along, is_row & (along < depth))
            b = fn.load(
                columns + (down if self.is_transposed else down * width), is_column & (down < depth)
            )
            total.set(dot(a, b, total.get()))
        result = total.get()
        if self.bias:
            result += p.load(self.bias, group * width + column, is_column).to(F32)
        p.store(self.k.results[0], row * width + column, result, is_row & is_column)
