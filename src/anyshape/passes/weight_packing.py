"""Weight packing: lays each matmul's right operand out in the panels that the micro-kernel reads.

Packing is ordinary views and a copy. So constant weights are packed in init like all that is
static, and other operands by a kernel that fuses with whatever computes them. A live weight is
left where it is, if a matmul's tasks can read it there.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

from anyshape.dims import Shape, Size, ceildiv, floordiv
from anyshape.fusion.patterns import attention_matmuls
from anyshape.graph import DType, Graph, Node, Value
from anyshape.graph.dtypes import INT8, is_float
from anyshape.loops.dots import select_dot
from anyshape.loops.weight_formats import WeightFormat
from anyshape.passes.live_weights import is_transposed, live_weight_behind, multiply_in_place
from anyshape.passes.rewrite import Rule, remade, rewrite
from anyshape.passes.weight_compression import lossless_format
from anyshape.primitives import GraphBuilder
from anyshape.primitives.control import Loop
from anyshape.primitives.dequantize import Dequantize
from anyshape.primitives.indexing import Gather
from anyshape.primitives.matmul import MatMul, PanelMatMul, SegmentMatMul
from anyshape.primitives.pointwise import Cast
from anyshape.primitives.views import Copy, Slice, Transpose, behind_reshapes, unbroadcast
from anyshape.target import TargetMachine
from anyshape.tiling.matmul import matmul_tile, round_up

_TINY = 4  # as the transforms of points and of colours are


def pack_weights(graph: Graph, target: TargetMachine) -> Graph:
    turns: dict[Graph, Size] = {}

    def rule_for(region: Graph) -> Rule:
        loops = (node.op for node in region.nodes if isinstance(node.op, Loop))
        turns.update((loop.body, loop.iteration.size) for loop in loops)
        return _Packer(region, target, turns.get(region, 0)).rule

    return rewrite(graph, rule_for)


class _Packer:
    def __init__(self, graph: Graph, target: TargetMachine, turn: Size) -> None:
        self._target, self._turn = target, turn
        # The choice reads every weight, and tied embeddings ask for it twice.
        self._lossless_format = cache(partial(lossless_format, target=target))
        in_attention = attention_matmuls(graph)
        self._matmuls = {
            node
            for node in graph.nodes
            if isinstance(node.op, MatMul)
            and node.results[0] not in in_attention
            and not _is_plain_reduction(*node.operands)
        }
        # A language model's embeddings are often also, transposed, the weights of its last layer.
        self._tied = {
            right.operands[0]: right
            for right in (node.operands[1] for node in graph.nodes if node in self._matmuls)
            if right.is_static and right.op == Transpose((1, 0)) and is_float(right.dtype)
            if not quantized_weights(right)
        }

    def rule(self, b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if node in self._matmuls:
            return self._matmul(b, *operands)
        if isinstance(node.op, SegmentMatMul):
            left, right, bounds = operands
            return multiply_in_place(b, left, right, self._target, 0, bounds)
        if isinstance(node.op, Gather) and node.operands[0] in self._tied:
            weights = remade(b, self._tied[node.operands[0]])
            _, panels = self._pack(b, weights)
            table = b.transpose(unpacked(b, panels, weights.shape), (1, 0))
            return b.cast(b.emit(node.op, table, operands[1]), weights.dtype)
        return None

    def _matmul(self, b: GraphBuilder, left: Value, right: Value) -> Value:
        turn = 0 if left.is_weight else self._turn
        # A weight's gradient sums over the rows of two activations, and reads both where they are.
        sums_rows = is_float(left.dtype) and not right.is_weight and is_transposed(left)
        if (sums_rows or live_weight_behind(right)) and (
            result := multiply_in_place(b, left, right, self._target, turn)
        ):
            return result
        *batch, inner, columns = right.shape
        if unbroadcast(right).shape[-2:] == (inner, columns):
            right = unbroadcast(right)
        int8 = select_dot(INT8, self._target)
        narrow_left, narrow_right = _uncast(b, left, int8.left), _uncast(b, right, int8.right)
        if left.dtype == int8.sum and narrow_left and narrow_right:
            left, right = narrow_left, narrow_right
        format, panels = self._pack(b, right)
        dot = select_dot(format.decoded, self._target, partial(_is_within, b, right))
        blocks = floordiv(panels.shape[-3] * dot.terms, format.block_elements)
        if dot.terms == 1:  # else the terms are integers, and the panel's zeros cancel any of them
            left = b.pad(left, -1, 0, b.facts.simplify(blocks * format.block - inner))
        spread = b.broadcast_to(panels, (*batch, *panels.shape[-4:]))
        return b.emit(PanelMatMul(columns, format, dot, turn=turn), left, spread)

    def _pack(self, b: GraphBuilder, right: Value) -> tuple[WeightFormat, Value]:
        """Chooses the format of `right`, and returns it with the panels."""
        if chosen := chosen_from_constants(right):  # all are packed in init, and one is chosen
            assert isinstance(chosen.op, Slice)
            format, stack = self._pack(b, chosen.operands[0])
            return format, b.squeeze(b.emit(chosen.op, stack), [0])
        quantized = quantized_weights(right)
        if quantized and isinstance(quantized.op, Dequantize):
            format = quantized.op.format
        else:
            format = self._lossless_format(right)
        dot = select_dot(format.decoded, self._target)
        width = matmul_tile(self._target, dot.sum.itemsize, right.shape[-1]).width
        if quantized:
            return format, _quantized_panels(b, quantized, width)
        return format, dense_panels(b, b.cast(right, format.dtype), width, dot.terms)


def _is_within(b: GraphBuilder, weights: Value, magnitude: int) -> bool:
    array = b.known(weights)
    return array is not None and bool(-magnitude <= array.min() and array.max() <= magnitude)


def padded(b: GraphBuilder, x: Value, axis: int, multiple: int) -> Value:
    return b.pad(x, axis, 0, b.facts.simplify(round_up(x.shape[axis], multiple) - x.shape[axis]))


def dense_panels(b: GraphBuilder, stored: Value, width: int, terms: int) -> Value:
    *batch, inner, columns = stored.shape
    whole = padded(b, padded(b, stored, -1, width), -2, terms)
    cut = b.reshape(whole, (*batch, ceildiv(inner, terms), terms, ceildiv(columns, width), width))
    return b.emit(Copy(), b.transpose(cut, (*range(len(batch)), -2, -4, -1, -3)))


def _quantized_panels(b: GraphBuilder, quantized: Value, width: int) -> Value:
    (words, *per_block), count = quantized.operands, ceildiv(quantized.shape[0], width)
    header = [b.unsqueeze(b.bitcast(x, words.dtype), [2]) for x in per_block]

    def lines(x: Value) -> Value:
        cut = b.reshape(padded(b, x, 0, width), (count, width, *x.shape[1:]))
        return b.transpose(cut, (0, 2, 3, 1))

    blocks = b.emit(Copy(), b.concat([lines(x) for x in (*header, words)], 2))
    return b.reshape(blocks, (count, blocks.shape[1] * blocks.shape[2], width, 1))


def quantized_weights(right: Value) -> Value | None:
    """Returns the `Dequantize` that `right` transposes, with or without its block's padding."""
    if not right.is_static or right.op != Transpose((1, 0)):
        return None
    (x,) = right.operands
    x = x.operands[0] if x.op == Slice(1, 0, x.shape[1]) else x
    return x if isinstance(x.op, Dequantize) else None


def chosen_from_constants(right: Value) -> Value | None:
    """Returns the slice behind `stack[i]`, if the stack is static and only a run can tell `i`."""
    chosen = behind_reshapes(right)
    is_member = (
        isinstance(chosen.op, Slice) and chosen.op.axis == 0 and chosen.shape == (1, *right.shape)
    )
    return chosen if is_member and chosen.operands[0].is_static and not chosen.is_static else None


def unpacked(b: GraphBuilder, panels: Value, shape: Shape) -> Value:
    """Views dense `panels` as the matrix that they were packed from."""
    count, lines, width, terms = panels.shape
    whole = b.reshape(b.transpose(panels, (1, 3, 0, 2)), (lines * terms, count * width))
    return b.slice(b.slice(whole, 0, 0, shape[0]), 1, 0, shape[1])


def _is_plain_reduction(left: Value, right: Value) -> bool:
    """A loop nest does better where no packed element is used twice, or a tile is mostly empty."""
    is_tiny = all(size in range(_TINY + 1) for size in right.shape[-2:])
    one_pass = left.shape[-2] == 1 and not (live_weight_behind(right) or right).is_weight
    return one_pass or is_tiny or right.shape[-1] == 1 or 0 in (*left.shape, *right.shape)


def _uncast(b: GraphBuilder, x: Value, dtype: DType) -> Value | None:
    """Returns the tensor of `dtype` that `x` was cast from, if there is one."""
    source = unbroadcast(x)
    if isinstance(source.op, Cast) and source.operands[0].dtype == dtype:
        return b.broadcast_to(source.operands[0], x.shape)
    return None
