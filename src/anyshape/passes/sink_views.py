"""Layout propagation: sinks reshapes and transposes below the pointwise operations after them.

`relu(transpose(reshape(a @ b)) + r)` becomes `transpose(reshape(relu(a @ b + r')))`. The pointwise
part can then be the matmul's epilogue, and the views meet their inverses in the next layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anyshape.graph import Graph, Node, Value
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.indexing import Gather
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Pointwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import (
    Broadcast,
    Concat,
    Reshape,
    Slice,
    Transpose,
    Window,
    moves_last_axis,
    unbroadcast,
)

_FEWEST_COLUMNS = 16  # a narrower epilogue has idle lanes


def sink_views(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for, SimplifyingBuilder)


def _has_own_layout(x: Value) -> bool:
    """Whether `x` is computed per call and its last axis is worth keeping; a window's is short."""
    return x.op is not None and not x.is_weight and not isinstance(x.op, Window)


def _is_channels_last_input(x: Value) -> bool:
    """As the images are that a forward pass saves."""
    is_wide = x.rank > 3 and isinstance(x.shape[-1], int) and x.shape[-1] >= _FEWEST_COLUMNS
    return x.op is None and is_wide


def _along_transposed_axis(
    b: GraphBuilder, op: Concat | Slice | Gather, operands: Sequence[Value]
) -> Value | None:
    """Joins, splits and pads channels-last tensors without turning them channels-first."""
    moved, indices = (operands[:1], operands[1:]) if isinstance(op, Gather) else (operands, ())
    if isinstance(op, Gather) and (op.batch_dims or indices[0].rank != 1):
        return None
    tensors = [x for x in moved if not isinstance(x.op, Broadcast)]
    view = tensors[0].op if tensors else None
    if not isinstance(view, Transpose) or view.order[-1] == len(view.order) - 1:
        return None
    if not all(x.op == view and _has_own_layout(x.operands[0]) for x in tensors):
        return None
    sources = [b.transpose(x, view.inverse) for x in moved]
    result = b.emit(replace(op, axis=view.order[op.axis]), *sources, *indices)
    return b.transpose(result, view.order)


def _rule_for(graph: Graph) -> Rule:
    after_matmul: set[Value] = set()  # pointwise functions of a matmul, in its shape
    after_scores: set[Value] = set()  # those of a matmul of two activations

    def follows_matmul(x: Value) -> bool:
        return isinstance(x.op, MatMul) or x in after_matmul

    def follows_scores(x: Value) -> bool:
        return x in after_scores or (isinstance(x.op, MatMul) and not x.operands[1].is_weight)

    def reduce_scores(b: GraphBuilder, op: Reduce, x: Value) -> Value | None:
        """Gives a softmax the shape of its matmul, which in PyTorch has the heads in the batch."""
        if op.axes != (x.rank - 1,) or not isinstance(x.op, Reshape):
            return None
        (scores,) = x.operands
        if scores.shape[-2:] != x.shape[-2:] or not follows_scores(scores):
            return None
        result = b.emit(replace(op, axes=(scores.rank - 1,)), scores)
        after_matmul.add(result)
        return b.reshape(result, (*x.shape[:-1], 1))

    def views_to_sink(x: Value) -> list[Value]:
        """The views that end in `x`, last first. None of them splits or merges the last axis."""
        views = []
        if isinstance(x.op, Transpose):
            views.append(x)
            x = x.operands[0]
        if (
            isinstance(x.op, Reshape)
            and x.shape[-1:] == x.operands[0].shape[-1:]
            and follows_matmul(x.operands[0])
        ):
            return [*views, x]
        is_across = any(map(moves_last_axis, views))
        keeps_layout = _has_own_layout(x) or _is_channels_last_input(x)
        return views if follows_matmul(x) or (is_across and keeps_layout) else []

    def shuffle_behind(x: Value) -> list[Value]:
        """The views, last first, that deal a wide matmul's columns out to neighbouring pixels."""
        views = []
        while isinstance(x.op, Reshape | Transpose):
            views.append(x)
            x = x.operands[0]
        moves_pixels = any(isinstance(view.op, Transpose) for view in views[1:-1])
        is_wide = follows_matmul(x) and x.shape[-1] not in range(_FEWEST_COLUMNS)
        return views if moves_pixels and is_wide else []

    def shuffle_to_sink(operands: Sequence[Value]) -> list[Value]:
        shuffles = [shuffle_behind(x) for x in operands if not unbroadcast(x).is_weight]
        kinds = {tuple(view.op for view in views) for views in shuffles}
        return shuffles[0] if len(kinds) == 1 else []

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if isinstance(node.op, Concat | Slice | Gather):
            return _along_transposed_axis(b, node.op, operands)
        if isinstance(node.op, Reduce):
            return reduce_scores(b, node.op, *operands)
        if not isinstance(node.op, Pointwise):
            return None
        views = (
            []
            if any(map(follows_matmul, operands))
            else shuffle_to_sink(operands) or max(map(views_to_sink, operands), key=len)
        )
        for view in views:
            if isinstance(view.op, Transpose):
                operands = [b.transpose(x, view.op.inverse) for x in operands]
            else:
                operands = [b.reshape(x, view.operands[0].shape) for x in operands]
        result = b.emit(node.op, *operands)
        if any(map(follows_matmul, operands)):
            after_matmul.add(result)
        if any(map(follows_scores, operands)):
            after_scores.add(result)
        for view in reversed(views):
            if isinstance(view.op, Transpose):
                result = b.transpose(result, view.op.order)
            else:
                result = b.reshape(result, view.shape)
        return result

    return rule
