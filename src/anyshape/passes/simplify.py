"""Canonicalization and algebraic simplification, so that every exporter gives the same graph.

Above all, broadcasts move toward the consumers: work is done at the smallest shape, and a mask
that only depends on the key never takes the size of the scores.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anyshape.dims import Size, estimate, le, product
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import BOOL, first_element, is_computable, is_float, widened
from anyshape.loops.kernels import MOST_NESTS
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import Primitive, replaced
from anyshape.primitives.indexing import Scatter, Take
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Elementwise, Pointwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.sources import SMALL_CONSTANT, Iota
from anyshape.primitives.views import (
    Broadcast,
    Concat,
    Copy,
    Reshape,
    Slice,
    Transpose,
    behind_reshapes,
    reshape_groups,
    unbroadcast,
)

Simplification = Callable[[GraphBuilder, Any, Sequence[Value]], Value | None]

_WORTH_TWO_STAGES = 16_384
_LONGEST_REPEATED_WEIGHT = 4096


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _flatten_concats, SimplifyingBuilder)


def _flatten_concats(graph: Graph) -> Rule:
    """Makes one Concat of a long chain, as a loop leaves it that appends to a tensor."""
    users, outputs, inner = graph.users(), set(graph.outputs), set[Value]()

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if not isinstance(op := node.op, Concat):
            return None
        (result,) = node.results
        readers = [x for user in users[result] for x in user.operands if x is result]
        if len(readers) == 1 and users[result][0].op == op and result not in outputs:
            inner.add(joined := b.emit(op, *operands))
            return joined
        pieces, waiting = [], list(operands)
        while waiting:
            if (last := waiting.pop()) in inner and last.op == op:
                waiting += last.operands
            else:
                pieces.append(last)
        return b.emit(op, *reversed(pieces)) if len(pieces) > MOST_NESTS else None

    return rule


class SimplifyingBuilder(GraphBuilder):
    """A builder that simplifies every node, including those that the rules emit."""

    def emit(self, op: Primitive, *operands: Value) -> Value:
        for kind, rule in _RULES:
            if isinstance(op, kind) and (result := rule(self, op, operands)):
                return result
        return super().emit(op, *operands)


def uniform_number(x: Value) -> Any:
    """The one number that fills `x`, or None."""
    array = unbroadcast(x).constant
    if array is None or not 0 < array.size <= SMALL_CONSTANT or not is_computable(array.dtype):
        return None
    first = first_element(array)
    return first if array.tobytes() == first.tobytes() * array.size else None


def _compute_before_broadcast(
    b: GraphBuilder, op: Primitive, operands: Sequence[Value]
) -> Value | None:
    fixed, spread = (operands[:1], operands[1:]) if isinstance(op, Take) else ((), operands)
    if not all(isinstance(x.op, Broadcast) for x in spread):
        return None
    sources, full = [unbroadcast(x) for x in spread], b.shape_of(spread[0])
    small = tuple(1 if all(x.shape[a] == 1 for x in sources) else n for a, n in enumerate(full))
    if small == full:
        return None
    # No index is valid in an empty axis, so none may be used where the result is empty with it.
    dropped = set(full).difference(small)
    if fixed and any(n in dropped and not b.facts.proves(le(1, n)) for n in b.shape_of(*fixed)):
        return None
    return b.broadcast_to(b.emit(op, *fixed, *(b.broadcast_to(x, small) for x in sources)), full)


def _scatter_before_broadcast(
    b: GraphBuilder, op: Scatter, operands: Sequence[Value]
) -> Value | None:
    """Scatters one column where all get the same, as when a mean counts its terms."""
    x, updates, *indices = operands
    if not (isinstance(x.op, Broadcast) and isinstance(updates.op, Broadcast)):
        return None
    for axis, index in enumerate(indices):
        counter = unbroadcast(index)
        along = [a for a, size in enumerate(counter.shape) if size != 1]
        if behind_reshapes(counter).op != Iota(x.shape[axis]) or len(along) != 1:
            continue
        others = [unbroadcast(y) for y in (updates, *indices[:axis], *indices[axis + 1 :])]
        is_alike = unbroadcast(x).shape[axis] == 1 and all(y.shape[along[0]] == 1 for y in others)
        if is_alike and b.facts.proves(le(1, x.shape[axis])):
            narrow = replaced(updates.shape, along[0], 1)
            moved, *places = (b.broadcast_to(y, narrow) for y in others)
            places.insert(axis, b.full(narrow, 0, index.dtype))
            start = b.broadcast_to(unbroadcast(x), replaced(x.shape, axis, 1))
            return b.broadcast_to(b.emit(op, start, moved, *places), x.shape)
    return None


def _merge_broadcasts(b: GraphBuilder, op: Broadcast, operands: Sequence[Value]) -> Value | None:
    (x,) = operands
    if isinstance(x.op, Broadcast):
        return b.broadcast_to(x.operands[0], op.shape)
    return x if tuple(map(b.facts.simplify, op.shape)) == b.shape_of(x) else None


def _transpose_early(b: GraphBuilder, op: Transpose, operands: Sequence[Value]) -> Value | None:
    (x,) = operands
    shape = [x.shape[axis] for axis in op.order]
    if isinstance(x.op, Broadcast):
        return b.broadcast_to(b.transpose(x.operands[0], op.order), shape)
    return b.transpose(x, op.order) if isinstance(x.op, Transpose) else None


def _slice_early(b: GraphBuilder, op: Slice, operands: Sequence[Value]) -> Value | None:
    (x,) = operands
    if not isinstance(x.op, Broadcast) or x.operands[0].shape[op.axis] not in (1, x.shape[op.axis]):
        return None
    source = x.operands[0]
    part = source if source.shape[op.axis] == 1 else b.emit(op, source)
    return b.broadcast_to(part, replaced(x.shape, op.axis, op.count))


def _reshape_early(b: GraphBuilder, op: Reshape, operands: Sequence[Value]) -> Value | None:
    (x,) = operands
    shape = tuple(map(b.facts.simplify, op.shape))
    if isinstance(x.op, Reshape) or shape == b.shape_of(x):
        return b.reshape(x, shape)
    if not isinstance(x.op, Broadcast) or 0 in x.shape:
        return None
    source = x.operands[0]
    small: list[Size] = []
    for old, new in reshape_groups(x.shape, shape):
        if all(size == 1 for size in source.shape[old]):
            small += [1] * len(shape[new])
        elif source.shape[old] == x.shape[old] and b.facts.same(
            product(x.shape[old]), product(shape[new])
        ):
            small += shape[new]
        elif source.is_weight and product(shape[new]) in range(_LONGEST_REPEATED_WEIGHT + 1):
            # A bias that repeats along a merged axis is written out, or each read would divide.
            repeated = list(source.shape)
            repeated[old] = x.shape[old]
            if product(repeated) not in range(_LONGEST_REPEATED_WEIGHT + 1):
                return None
            source = b.emit(Copy(), b.broadcast_to(source, repeated))
            small += shape[new]
        else:
            return None
    return b.broadcast_to(b.reshape(source, small), shape)


def _drop_neutral_operand(
    b: GraphBuilder, op: Elementwise, operands: Sequence[Value]
) -> Value | None:
    numbers = [uniform_number(x) for x in operands]
    if op.function == "select":
        return None if numbers[0] is None else operands[1 if numbers[0] else 2]
    neutral = {"mul": 1, "div": 1, "and": 1, "or": 0, "add": 0, "sub": 0}.get(op.function)
    if neutral is None or (neutral == 0 and is_float(operands[0].dtype)):  # -0.0 + 0.0 is 0.0
        return None
    if numbers[1] == neutral:
        return operands[0]
    return operands[1] if numbers[0] == neutral and op.function not in ("div", "sub") else None


def _compare_positions_with_zero(
    b: GraphBuilder, op: Elementwise, operands: Sequence[Value]
) -> Value | None:
    """Folds `0 <= arange(n)`, which is how exporters write "every position"."""
    if op.function == "le" and (bound := uniform_number(operands[0])) is not None and bound <= 0:
        source = operands[1]
        while isinstance(source.op, Broadcast | Reshape | Transpose):
            source = source.operands[0]
        if isinstance(source.op, Iota):
            return b.full(operands[1].shape, True, BOOL)
    return None


def _widen_matmul(b: GraphBuilder, op: MatMul, operands: Sequence[Value]) -> Value | None:
    """Widens a matmul of narrow types, since the micro-kernels multiply only 32 and 64 bits."""
    dtype = operands[0].dtype
    if dtype.itemsize >= 4 or op.widens:
        return None
    wide = widened(dtype) if is_float(dtype) else np.dtype(np.int32)
    return b.cast(b.emit(op, *(b.cast(x, wide) for x in operands)), dtype)


def _reduce_planes_as_rows(b: GraphBuilder, op: Reduce, operands: Sequence[Value]) -> Value | None:
    """Merges the last axes of an input, as in global pooling, so that short rows fill vectors."""
    (x,), kept = operands, operands[0].rank - len(op.axes)
    if x.op is not None or len(op.axes) < 2 or op.axes[0] != kept or product(x.shape[:kept]) == 1:
        return None
    rows = b.reshape(x, (*x.shape[:kept], product(x.shape[kept:])))
    return b.reshape(b.emit(Reduce(op.kind, (kept,)), rows), (*x.shape[:kept], *[1] * len(op.axes)))


def _reduce_rows_first(b: GraphBuilder, op: Reduce, operands: Sequence[Value]) -> Value | None:
    """Reduces a whole tensor in two stages, so that threads can share the rows of the first."""
    (x,) = operands
    long_axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    if len(long_axes) < 2 or not set(long_axes) <= set(op.axes) or x.dtype != widened(x.dtype):
        return None
    if estimate(x.count) < _WORTH_TWO_STAGES:
        return None
    rows = b.emit(Copy(), b.emit(Reduce(op.kind, tuple(long_axes[-1:])), x))
    flat = b.reduce(op.kind, b.reshape(rows, (rows.count,)), [0])
    return b.reshape(flat, (1,) * x.rank)


_RULES: list[tuple[type[Primitive], Simplification]] = [
    (Elementwise, _drop_neutral_operand),
    (Elementwise, _compare_positions_with_zero),
    (Pointwise, _compute_before_broadcast),
    (Take, _compute_before_broadcast),
    (Scatter, _scatter_before_broadcast),
    (Broadcast, _merge_broadcasts),
    (Transpose, _transpose_early),
    (Slice, _slice_early),
    (Reshape, _reshape_early),
    (MatMul, _widen_matmul),
    (Reduce, _reduce_rows_first),
    (Reduce, _reduce_planes_as_rows),
]
