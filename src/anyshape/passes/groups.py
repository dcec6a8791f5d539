"""The kinds of fused groups, and how each becomes a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from anyshape.dims import Shape, Size, flatten, symbols_of
from anyshape.graph import Value
from anyshape.loops import (
    AttentionKernel,
    Axis,
    Buffer,
    Kernel,
    Load,
    LoopKernel,
    MatmulKernel,
    Nest,
    Rows,
    Store,
    Term,
)
from anyshape.loops.access import linear_in
from anyshape.loops.terms import Indirect, axes_of
from anyshape.passes.domains import nest_over
from anyshape.passes.elements import Elements
from anyshape.passes.patterns import Attention
from anyshape.primitives.base import Standalone
from anyshape.primitives.views import Concat
from anyshape.target import Target
from anyshape.tiling.matmul import attention_tile, round_up


@dataclass(frozen=True)
class Group:
    """Stores `roots`, and inlines what they need that is not stored."""

    roots: tuple[Value, ...]

    def kernel(self, elements: Elements, target: Target) -> Kernel:
        raise NotImplementedError


def _stored(
    elements: Elements, root: Value, index: Shape, value: Term, axes: Sequence[Axis]
) -> Store:
    memory = elements.memory
    return elements.terms.store(
        memory.buffer(root), flatten(index, memory.strides(root)), value, axes
    )


@dataclass(frozen=True)
class LoopGroup(Group):
    """Roots of one shape, in one nest."""

    def kernel(self, elements: Elements, target: Target) -> Kernel:
        def body(index: Shape, axes: tuple[Axis, ...]) -> list[Store]:
            elements.forget()
            return [_stored(elements, r, index, elements.at(r, index), axes) for r in self.roots]

        return LoopKernel((nest_over(elements.terms, self.roots[0].shape, body),))


@dataclass(frozen=True)
class ConcatGroup(Group):
    """One nest for each piece, so that no element tests where it belongs."""

    def kernel(self, elements: Elements, target: Target) -> Kernel:
        (root,) = self.roots
        assert isinstance(root.op, Concat)
        along = root.op.axis

        def nest(piece: Value, start: Size) -> Nest:
            def body(index: Shape, axes: tuple[Axis, ...]) -> list[Store]:
                elements.forget()
                place = (*index[:along], index[along] + start, *index[along + 1 :])
                return [_stored(elements, root, place, elements.at(piece, index), axes)]

            return nest_over(elements.terms, piece.shape, body)

        starts = itertools.accumulate((piece.shape[along] for piece in root.operands), initial=0)
        pieces = zip(root.operands, starts, strict=False)
        return LoopKernel(
            tuple(nest(piece, start) for piece, start in pieces if 0 not in piece.shape)
        )


@dataclass(frozen=True)
class StandaloneGroup(Group):
    def kernel(self, elements: Elements, target: Target) -> Kernel:
        (root,) = self.roots
        assert isinstance(root.op, Standalone)
        return root.op.kernel(elements.site(root), elements.memory.buffer(root))


class _Template:
    """Builds the hooks of a template whose result has the batch axes, `row` and `column`."""

    def __init__(self, elements: Elements, shape: Shape) -> None:
        self.elements, self.terms = elements, elements.terms
        self.batch, self.batch_index = self.terms.domain(shape[:-2])
        self.row = self.terms.axis(shape[-2], set(self.batch))
        self.column = self.terms.axis(shape[-1], {*self.batch, self.row})

    def staging(
        self, source: Value, along: Axis, buffer: Buffer, pitch: Size, transposed: bool = False
    ) -> Nest:
        """Copies the rows `along` of `source`, or else its columns, to `buffer`."""

        def body(index: Shape, axes: tuple[Axis, ...]) -> list[Store]:
            self.elements.forget()
            place = (index[0], along.size) if transposed else (along.size, index[0])
            value = self.elements.at(source, (*self.batch_index, *place))
            return [self.terms.store(buffer, along.size * pitch + index[0], value, axes)]

        length = source.shape[-2 if transposed else -1]
        return nest_over(self.terms, (length,), body, self.batch, [along])

    def give(self, product: Value, buffer: Buffer, pitch: Size) -> None:
        """All that reads `product` does so in the row at hand."""
        self.elements.given[product] = lambda i: self.terms.load(
            buffer, self.row.size * pitch + i[-1]
        )

    def epilogue(self, root: Value) -> Nest:
        index = (*self.batch_index, self.row.size, self.column.size)
        axes = (*self.batch, self.row, self.column)
        store = _stored(self.elements, root, index, self.elements.at(root, index), axes)
        return Nest((self.row, self.column), (store,))


@dataclass(frozen=True)
class MatmulGroup(Group):
    product: Value

    def kernel(self, elements: Elements, target: Target) -> Kernel:
        left, packed = self.product.operands
        dtype, inner, width = self.product.dtype, left.shape[-1], packed.shape[-2]
        assert isinstance(width, int)
        hooks = _Template(elements, self.product.shape)
        staged, tile = Buffer(left.dtype, "staged"), Buffer(dtype, "tile")
        a = _rows_in_place(hooks, left) or hooks.staging(left, hooks.row, staged, inner)
        first = elements.at(packed, (*hooks.batch_index, 0, 0, 0, 0))
        assert isinstance(first, Load)
        panels = Rows(first.buffer, first.offset, inner * width)
        hooks.give(self.product, tile, width)
        epilogue = hooks.epilogue(self.roots[0])
        return MatmulKernel(
            dtype,
            hooks.batch,
            hooks.row,
            hooks.column,
            inner,
            width,
            a,
            panels,
            epilogue,
            staged,
            tile,
        )


def _rows_in_place(hooks: _Template, left: Value) -> Rows | None:
    k = hooks.terms.axis(left.shape[-1], {*hooks.batch, hooks.row})
    element = hooks.elements.at(left, (*hooks.batch_index, hooks.row.size, k.size))
    if not isinstance(element, Load) or element.when:
        return None
    if any(isinstance(symbol, Indirect) for symbol in symbols_of(element.offset)):
        return None
    along_row = linear_in(element.offset, k)
    across = linear_in(along_row[1], hooks.row) if along_row and along_row[0] == 1 else None
    return (
        Rows(element.buffer, across[1], across[0]) if across and not axes_of([across[0]]) else None
    )


@dataclass(frozen=True)
class AttentionGroup(Group):
    match: Attention

    def kernel(self, elements: Elements, target: Target) -> Kernel:
        (q, k), (weights, v) = self.match.scores.operands, self.match.result.operands
        dtype, depth, terms = q.dtype, q.shape[-1], elements.terms
        hooks = _Template(elements, self.match.result.shape)
        batch, row = hooks.batch, hooks.row
        key = terms.axis(weights.shape[-1], {*batch, row})
        shape = attention_tile(target, dtype.itemsize)
        # The extra vector keeps the rows of scores from falling into the same cache sets.
        score_pitch = round_up(key.extent, shape.width) + shape.lanes
        value_pitch = round_up(v.shape[-1], shape.width)
        names = ("queries", "keys", "values", "scores", "tile")
        queries, keys, values, scores, tile = (Buffer(dtype, name) for name in names)
        staging = (
            hooks.staging(q, row, queries, depth),
            hooks.staging(k, key, keys, depth, transposed=True),
            hooks.staging(v, key, values, value_pitch),
        )
        hooks.give(self.match.scores, scores, score_pitch)
        hooks.give(self.match.result, tile, value_pitch)
        weight = elements.at(weights, (*hooks.batch_index, row.size, key.size))
        store = terms.store(scores, row.size * score_pitch + key.size, weight, (*batch, row, key))
        return AttentionKernel(
            dtype,
            batch,
            row,
            key,
            hooks.column,
            depth,
            score_pitch,
            value_pitch,
            *staging,
            Nest((row, key), (store,)),
            hooks.epilogue(self.roots[0]),
            queries,
            keys,
            values,
            scores,
            tile,
        )
