"""Lowers matmuls and attention to the CPU's templates, with loop nests as their hooks."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.dims import Shape, Size, flatten, floordiv, product
from anyshape.fusion.domains import nest_over
from anyshape.fusion.elements import Elements
from anyshape.fusion.groups import Group, store_of
from anyshape.fusion.patterns import Attention
from anyshape.fusion.runs import address_runs
from anyshape.graph import Value
from anyshape.graph.dtypes import INT32, INT64
from anyshape.loops import (
    AttentionKernel,
    Axis,
    Buffer,
    Kernel,
    Load,
    MatmulKernel,
    Nest,
    Rows,
    Store,
)
from anyshape.loops.access import linear_in
from anyshape.loops.kernels import Lines
from anyshape.loops.terms import Reduce, axes_of, loaded_positions, walk
from anyshape.loops.weight_formats import Dense
from anyshape.primitives.base import numbers, replaced
from anyshape.primitives.matmul import (
    LiveRange,
    RoundedScores,
    StridedMatMul,
    TiledMatMul,
    VisibleKeys,
)
from anyshape.target import TargetMachine
from anyshape.tiling.matmul import attention_tile, matmul_tile, round_up

_MOST_HEADS = 256


class _Template:
    """Builds the hooks of a template whose result has the batch axes, `row` and `column`.

    Each `group` neighbours along the last batch axis share their right operands. They count as
    one, and their rows take turns.
    """

    def __init__(self, elements: Elements, shape: Shape, group: int = 1) -> None:
        self.elements, self.terms = elements, elements.terms
        *batch, rows, columns = shape
        batch[-1:] = [floordiv(size, group) for size in batch[-1:]]
        self.batch, index = self.terms.domain(batch)
        self.row = self.terms.axis(rows * group, set(self.batch))
        self.column = self.terms.axis(columns, {*self.batch, self.row})
        self.batch_index = (*index[:-1], *(i * group for i in index[-1:]))
        row, member = self.terms.facts.divide(self.row.size, group)
        self.row_index = (*index[:-1], *(i * group + member for i in index[-1:]), row)

    def staging(
        self, source: Value, along: Axis, buffer: Buffer, pitch: Size, transposed: bool = False
    ) -> Nest:
        """Copies the rows `along` of `source`, or else its columns, to `buffer`."""
        *batch, line = self.row_index if along is self.row else (*self.batch_index, along.size)

        def body(index: Shape, axes: tuple[Axis, ...]) -> list[Store]:
            self.elements.forget()
            place = (index[0], line) if transposed else (line, index[0])
            value = self.elements.at(source, (*batch, *place))
            return [self.terms.store(buffer, along.size * pitch + index[0], value, axes)]

        length = source.shape[-2 if transposed else -1]
        return nest_over(self.terms, (length,), body, self.batch, [along])

    def bounds(self, source: Value) -> Nest:
        """Stores the first and the end of the terms that the matrix at hand sums."""
        ends = Buffer(INT64, "segment")
        values = (self.elements.at(source, (*self.batch_index, 0, n)) for n in range(2))
        return Nest(
            (), tuple(self.terms.store(ends, *each, self.batch) for each in enumerate(values))
        )

    def give(self, matmul: Value, buffer: Buffer, pitch: Size) -> None:
        """Makes the hooks read `matmul` from `buffer`, in the row at hand."""
        self.elements.given[matmul] = lambda i: self.terms.load(
            buffer, self.row.size * pitch + i[-1]
        )

    def epilogue(self, root: Value) -> Nest:
        self.elements.next_nest()
        index = (*self.row_index, self.column.size)
        axes = (*self.batch, self.row, self.column)
        store = store_of(self.elements, root, index, self.elements.at(root, index), axes)
        return Nest((self.row, self.column), (store,))


@dataclass(frozen=True)
class MatmulGroup(Group):
    matmul: Value

    def kernel(self, elements: Elements, target: TargetMachine) -> Kernel:
        (left, right, *segments), op = self.matmul.operands, self.matmul.op
        assert isinstance(op, TiledMatMul)
        hooks = _Template(elements, self.matmul.shape)
        inner = hooks.terms.facts.simplify(round_up(left.shape[-1], op.dot.terms))
        staged, tile = Buffer(left.dtype, "staged"), Buffer(op.dot.sum, "tile")
        if isinstance(op, StridedMatMul):
            lines, width = op.lines, matmul_tile(target, op.dot.sum.itemsize, op.columns).width
            offset = op.offset + flatten(hooks.batch_index, op.strides[:-1])
            b = Rows(elements.memory.buffer(right), offset, op.strides[-1])
        else:
            lines, (width,) = None, numbers(right.shape[-2:-1])
            first = elements.at(right, (*hooks.batch_index, 0, 0, 0, 0))
            assert isinstance(first, Load)
            b = Rows(first.buffer, first.offset, product(right.shape[-3:]))
        may_be_reordered = lines is not None and lines.taps > 1
        is_ragged = inner != left.shape[-1]  # the last lane would reach past the row
        a: Rows | Nest | None = None
        if not (may_be_reordered or is_ragged):
            a = _in_place(hooks, left, may_transpose=lines == Lines(are_columns=False))
        runs = None
        if not (a or lines) and isinstance(op.format, Dense):
            a, runs = address_runs(
                elements, left, (*hooks.batch, hooks.row), hooks.row_index, op.dot.terms
            )
            staged = a.stores[0].buffer if a else staged
        a = a or hooks.staging(left, hooks.row, staged, inner)
        segment = hooks.bounds(*segments) if segments else None
        hooks.give(self.matmul, tile, width)
        epilogue = hooks.epilogue(self.roots[0])
        batch, row, column = hooks.batch, hooks.row, hooks.column
        parts = batch, row, column, inner, width, a, b, lines, epilogue, staged, tile, runs
        return MatmulKernel(op.dot, op.format, *parts, turn=op.turn, segment=segment)


def _in_place(hooks: _Template, left: Value, may_transpose: bool) -> Rows | None:
    k = hooks.terms.axis(left.shape[-1], {*hooks.batch, hooks.row})
    element = hooks.elements.at(left, (*hooks.batch_index, hooks.row.size, k.size))
    if not isinstance(element, Load) or element.when:
        return None
    if loaded_positions([element.offset]):
        return None
    along = linear_in(element.offset, k)
    across = linear_in(along[1], hooks.row) if along else None
    if not along or not across or axes_of([along[0], across[0]]):
        return None
    if along[0] == 1:
        return Rows(element.buffer, across[1], across[0])
    is_transposed = may_transpose and across[0] == 1
    return Rows(element.buffer, across[1], along[0], is_transposed) if is_transposed else None


@dataclass(frozen=True)
class AttentionGroup(Group):
    match: Attention

    def kernel(self, elements: Elements, target: TargetMachine) -> Kernel:
        (q, k), (weights, v) = self.match.scores.operands, self.match.result.operands
        dtype, depth, terms = q.dtype, q.shape[-1], elements.terms
        group = _sharing_heads(elements, k, v)
        hooks = _Template(elements, self.match.result.shape, group)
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
        weight = elements.at(weights, (*hooks.row_index, key.size))
        ends, visible = Buffer(INT32, "ends"), None
        # A further reduction would be one inside the mask, which needs all keys.
        may_skip = sum(isinstance(term, Reduce) for term in walk([weight])) == 2
        if weights.op == VisibleKeys() and may_skip:
            end = elements.at(weights.operands[1], (*hooks.row_index, 0))
            visible = Nest((row,), (terms.store(ends, row.size, end, (*batch, row)),))
        ranges, live = Buffer(INT32, "ranges"), None
        if v.op == LiveRange() and may_skip:
            bounds = [elements.at(v.operands[1], (*hooks.batch_index, 0, n)) for n in range(3)]
            bounds[:2] = (terms.apply("mul", x, terms.literal(group, INT32)) for x in bounds[:2])
            live = Nest((), tuple(terms.store(ranges, n, x, batch) for n, x in enumerate(bounds)))
        store = terms.store(scores, row.size * score_pitch + key.size, weight, (*batch, row, key))
        # Weights replace their scores, so rows stay outside: a row's sums come before its stores.
        weigh = Nest((row, key), (store,), ordered=frozenset([row]))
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
            weigh,
            hooks.epilogue(self.roots[0]),
            queries,
            keys,
            values,
            scores,
            tile,
            visible,
            ends,
            live,
            ranges,
            self.match.scores.op == RoundedScores(),
        )


def _sharing_heads(elements: Elements, *operands: Value) -> int:
    """Returns the group size of GQA: how many neighbouring heads read the same `operands`."""
    shape, group = operands[0].shape, 1
    heads = shape[-3] if len(shape) > 2 else 1
    if not isinstance(heads, int) or heads > _MOST_HEADS:
        return 1
    for size in range(2, heads + 1):
        is_candidate = heads % size == 0 and size % group == 0
        if is_candidate and all(_is_shared_by(size, x, elements) for x in operands):
            group = size
    return group


def _is_shared_by(heads: int, x: Value, elements: Elements) -> bool:
    elements.forget()
    axis, member = x.rank - 3, elements.terms.axis(heads, set())
    groups = replaced(x.shape, axis, floordiv(x.shape[axis], heads))
    _, index = elements.terms.domain(groups, [member])
    element = elements.at(x, replaced(index, axis, index[axis] * heads + member.size))
    return member not in element.axes
