"""Packs the right operands of matrix products into the panels that the micro-kernel streams.

Packing is ordinary views and a copy. So constant weights are packed in init like all that is
static, and other operands by a kernel that fuses with whatever computes them.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.dims import Shape, ceildiv
from anyshape.fusion.patterns import Patterns
from anyshape.graph import DType, Graph, Node, Value
from anyshape.graph.dtypes import INT8, INT32, is_float
from anyshape.passes.int8_matmul import left_byte_type
from anyshape.passes.narrow_weights import exact_storage
from anyshape.passes.rewrite import remade, rewrite
from anyshape.primitives import GraphBuilder
from anyshape.primitives.dequantize import Dequantize
from anyshape.primitives.indexing import Gather
from anyshape.primitives.matmul import MatMul, PanelMatMul
from anyshape.primitives.pointwise import Cast
from anyshape.primitives.views import Copy, Slice, Transpose, behind_reshapes, unbroadcast
from anyshape.target import TargetMachine
from anyshape.tiling.matmul import matmul_tile, terms_per_step


def pack_weights(graph: Graph, target: TargetMachine) -> Graph:
    return rewrite(graph, lambda region: _Packer(region, target).rule)


class _Packer:
    def __init__(self, graph: Graph, target: TargetMachine) -> None:
        self._target = target
        self._storage: dict[Value, DType] = {}
        matches = Patterns(graph).attentions()
        in_attention = {value for match in matches for value in (match.scores, match.result)}
        self._products = {
            node
            for node in graph.nodes
            if isinstance(node.op, MatMul)
            and node.results[0] not in in_attention
            and not _is_plain_reduction(*node.operands)
        }
        # A language model's embeddings are often also, transposed, the weights of its last layer.
        self._tied = {
            right.operands[0]: right
            for right in (node.operands[1] for node in graph.nodes if node in self._products)
            if right.is_static and right.op == Transpose((1, 0)) and is_float(right.dtype)
        }

    def rule(self, b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if node in self._products:
            return self._product(b, *operands)
        if isinstance(node.op, Gather) and node.operands[0] in self._tied:
            weights = remade(b, self._tied[node.operands[0]])
            table = b.transpose(_unpacked(b, self._panels(b, weights), weights.shape), (1, 0))
            return b.cast(b.emit(node.op, table, operands[1]), weights.dtype)
        return None

    def _product(self, b: GraphBuilder, left: Value, right: Value) -> Value:
        dtype, (*batch, inner, columns) = left.dtype, right.shape
        if coded := coded_weights(right):
            return self._coded_product(b, left, coded)
        if unbroadcast(right).shape[-2:] == (inner, columns):
            right = unbroadcast(right)
        left_bytes, right_bytes = (
            _bytes_of(b, left, left_byte_type(self._target)),
            _bytes_of(b, right, INT8),
        )
        if left_bytes and right_bytes:
            left, right = left_bytes, right_bytes
        panels = self._panels(b, right)
        _, steps, _, group = panels.shape[-4:]
        left = b.pad(left, -1, 0, b.facts.simplify(steps * group - inner))
        spread = b.broadcast_to(panels, (*batch, *panels.shape[-4:]))
        return b.emit(PanelMatMul(columns, dtype), left, spread)

    def _coded_product(self, b: GraphBuilder, left: Value, weights: Value) -> Value:
        assert isinstance(weights.op, Dequantize)
        (words, *per_block), (columns, inner) = weights.operands, weights.shape
        header = [b.unsqueeze(b.bitcast(x, words.dtype), [2]) for x in per_block]
        width = matmul_tile(self._target, 4, columns).width
        count = ceildiv(columns, width)

        def turned(x: Value) -> Value:
            padded = b.pad(x, 0, 0, count * width - columns)
            return b.transpose(b.reshape(padded, (count, width, *x.shape[1:])), (0, 2, 3, 1))

        panels = b.emit(Copy(), b.concat([turned(x) for x in (*header, words)], 2))
        left = b.pad(left, -1, 0, inner - left.shape[-1])
        return b.emit(PanelMatMul(columns, left.dtype, weights.op.codes), left, panels)

    def _panels(self, b: GraphBuilder, right: Value) -> Value:
        if chosen := _chosen_from_constants(right):  # all are packed in init, and one is chosen
            assert isinstance(chosen.op, Slice)
            return b.squeeze(b.emit(chosen.op, self._panels(b, chosen.operands[0])), [0])
        *batch, inner, columns = right.shape
        width = matmul_tile(self._target, max(right.dtype.itemsize, 4), columns).width
        if right not in self._storage:
            self._storage[right] = exact_storage(right, self._target)
        stored = b.cast(right, self._storage[right])
        group = terms_per_step(stored.dtype.itemsize)
        count, steps = ceildiv(columns, width), ceildiv(inner, group)
        padded = b.pad(stored, -1, 0, b.facts.simplify(count * width - columns))
        padded = b.pad(padded, -2, 0, b.facts.simplify(steps * group - inner))
        cut = b.reshape(padded, (*batch, steps, group, count, width))
        return b.emit(Copy(), b.transpose(cut, (*range(len(batch)), -2, -4, -1, -3)))


def coded_weights(right: Value) -> Value | None:
    """The dequantised weights that `right` is the transpose of, but for the last block's excess."""
    if not right.is_static or right.op != Transpose((1, 0)):
        return None
    (x,) = right.operands
    x = x.operands[0] if x.op == Slice(1, 0, x.shape[1]) else x
    return x if isinstance(x.op, Dequantize) else None


def _chosen_from_constants(right: Value) -> Value | None:
    """The slice behind `stack[i]`, if the stack is static and only a run can tell `i`."""
    chosen = behind_reshapes(right)
    is_member = (
        isinstance(chosen.op, Slice) and chosen.op.axis == 0 and chosen.shape == (1, *right.shape)
    )
    return chosen if is_member and chosen.operands[0].is_static and not chosen.is_static else None


def _unpacked(b: GraphBuilder, panels: Value, shape: Shape) -> Value:
    """A view of `panels` as the matrix that they were packed from."""
    count, steps, width, group = panels.shape
    whole = b.reshape(b.transpose(panels, (1, 3, 0, 2)), (steps * group, count * width))
    return b.slice(b.slice(whole, 0, 0, shape[0]), 1, 0, shape[1])


def _is_plain_reduction(left: Value, right: Value) -> bool:
    """Where no packed element would be used twice, a loop nest does better."""
    one_pass = left.shape[-2] == 1 and not right.is_static
    return one_pass or right.shape[-1] == 1 or 0 in (*left.shape, *right.shape)


def _bytes_of(b: GraphBuilder, x: Value, dtype: DType) -> Value | None:
    """The bytes that the int32 tensor `x` was cast from."""
    source = unbroadcast(x)
    if x.dtype == INT32 and isinstance(source.op, Cast) and source.operands[0].dtype == dtype:
        return b.broadcast_to(source.operands[0], x.shape)
    return None
