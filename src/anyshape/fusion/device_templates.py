"""Lowers matmul and attention groups to the block kernels of a device."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.dims import Shape
from anyshape.fusion.cpu_templates import AttentionGroup, MatmulGroup
from anyshape.fusion.elements import Elements
from anyshape.fusion.groups import store_of
from anyshape.graph import Value
from anyshape.loops import Axis, Buffer, Kernel, Nest
from anyshape.loops.block_kernels import BlockAttentionKernel, BlockMatmulKernel
from anyshape.primitives.matmul import BlockMatMul, VisibleKeys
from anyshape.target import TargetMachine


class _Hooks:
    """Builds the hooks of a template whose result has the batch axes, `row` and `column`."""

    def __init__(self, elements: Elements, shape: Shape) -> None:
        self.elements, self.terms = elements, elements.terms
        self.batch, self._batch_index = self.terms.domain(shape[:-2])
        self._taken = set(self.batch)
        self.row, self.column = self.axes(shape[-2:])

    def axes(self, extents: Shape) -> list[Axis]:
        made = []
        for extent in extents:
            made.append(self.terms.axis(extent, self._taken))
            self._taken.add(made[-1])
        return made

    def reading(self, name: str, matrix: Value, *axes: Axis) -> Nest:
        """With one axis, it reads the matrix's only column."""
        down, across, *_ = *(axis.size for axis in axes), 0
        element = self.elements.at(matrix, (*self._batch_index, down, across))
        store = self.terms.store(Buffer(matrix.dtype, name), 0, element, (*self.batch, *axes))
        return Nest(axes, (store,))

    def given(self, name: str, matmul: Value) -> Buffer:
        """A private buffer for the current row of `matmul`. Its users read no other row."""
        buffer, axes = Buffer(matmul.dtype, name), (*self.batch, self.row)
        self.elements.given[matmul] = lambda index: self.terms.reload(buffer, index[-1], (), axes)
        return buffer

    def epilogue(self, root: Value) -> Nest:
        self.elements.next_nest()
        index = (*self._batch_index, self.row.size, self.column.size)
        axes = (*self.batch, self.row, self.column)
        store = store_of(self.elements, root, index, self.elements.at(root, index), axes)
        return Nest((self.row, self.column), (store,))


@dataclass(frozen=True)
class BlockMatmulGroup(MatmulGroup):
    def kernel(self, elements: Elements, target: TargetMachine) -> Kernel:
        (left, right), op = self.matmul.operands, self.matmul.op
        assert isinstance(op, BlockMatMul)
        hooks = _Hooks(elements, self.matmul.shape)
        row, column, (inner,) = hooks.row, hooks.column, hooks.axes(left.shape[-1:])
        a = hooks.reading("a", left, row, inner)
        b = hooks.reading("b", right, *((column, inner) if op.transposed else (inner, column)))
        tile = hooks.given("tile", self.matmul)
        epilogue = hooks.epilogue(self.roots[0])
        return BlockMatmulKernel(hooks.batch, row, column, inner, a, b, epilogue, tile)


@dataclass(frozen=True)
class BlockAttentionGroup(AttentionGroup):
    def kernel(self, elements: Elements, target: TargetMachine) -> Kernel:
        (q, k), (weights, v) = self.match.scores.operands, self.match.result.operands
        hooks = _Hooks(elements, self.match.result.shape)
        row, column = hooks.row, hooks.column
        key, depth = hooks.axes((weights.shape[-1], q.shape[-1]))
        scores = hooks.given("scores", self.match.scores)
        tile = hooks.given("tile", self.match.result)
        has_ends = weights.op == VisibleKeys()
        visible = hooks.reading("ends", weights.operands[1], row) if has_ends else None
        return BlockAttentionKernel(
            hooks.batch,
            row,
            key,
            column,
            depth,
            hooks.reading("q", q, row, depth),
            hooks.reading("k", k, depth, key),
            hooks.reading("v", v, key, column),
            hooks.reading("weights", weights, row, key),
            hooks.epilogue(self.roots[0]),
            scores,
            tile,
            visible,
        )
