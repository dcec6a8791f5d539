"""The pass that makes a CPU multiply by rounded weights: see docs/architecture.md.

Each row and each column has a scale of its own, and integer sums are exact. So a row's result
depends neither on the rows beside it nor on the threads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from anyshape.graph import DType, Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32, INT8, INT16, UINT8, is_float
from anyshape.loops.dots import multiplies, select_dot
from anyshape.loops.weight_formats import FORMATS, NIBBLES, Dense, Nibbles, WeightFormat
from anyshape.passes.half_matmul import narrow_type, narrowed
from anyshape.passes.precision.selection import Linear, find_linears, find_lookups, find_scores
from anyshape.passes.precision.weights import Basis, Rounded, basis_for, round_weights
from anyshape.passes.rewrite import Rule, remade, rewrite
from anyshape.passes.weight_compression import lossless_format
from anyshape.passes.weight_packing import dense_panels, padded, unpacked
from anyshape.passes.winograd import image_behind
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import Primitive, numbers
from anyshape.primitives.matmul import PanelMatMul, RoundedScores
from anyshape.primitives.pointwise import Cast
from anyshape.primitives.row_quantization import (
    LONGEST_INT16_ROW,
    UNSIGNED_ZERO,
    QuantizeRows,
    RowScales,
    largest_level,
)
from anyshape.primitives.views import Copy, Transpose
from anyshape.target import TargetMachine
from anyshape.tiling.matmul import matmul_tile

# Is given a node's rounded result and its exact one, and builds the one to go on with.
Probe: TypeAlias = Callable[[GraphBuilder, Value, Value], Value]

_LONGEST_BYTE_ROW = 65_536  # times 255 * 127, it still fits int32
_PART_UNIT = 256
# By the bytes of a term: with fewer filters, Winograd's convolution in float32 is faster.
_FEWEST_FILTERS = {1: 256, 2: 512, 4: 1024}


def lower_precision(
    graph: Graph, target: TargetMachine, precision: str, probe: Probe | None
) -> Graph:
    def rule_for(region: Graph) -> Rule | None:
        format = format_of(precision, target)
        linears = [
            linear._replace(is_last=linear.is_last and region is graph)
            for linear in find_linears(region)
            if not _suits_winograd(linear, format)
        ]
        scores = find_scores(region) if multiplies(INT16, target) and not probe else set()
        lowering = _Lowering(region, linears, target, format, probe)

        def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
            if node in scores:
                return b.emit(RoundedScores(), *operands)
            return lowering.rule(b, node, operands)

        return rule if linears or scores else None

    return rewrite(graph, rule_for)


def format_of(precision: str, target: TargetMachine) -> WeightFormat:
    """How weights are stored, and what they are multiplied as."""
    if precision == "half":  # a CPU that gains nothing from int16 multiplies in float32
        return FORMATS["int16" if multiplies(INT16, target) else "float16"]
    # Where the dot for bytes only widens them, the rows may as well be int16.
    widens = select_dot(INT8, target).instruction == "pmaddwd"
    format = NIBBLES if precision == "int4" else FORMATS["int8"]
    return replace(format, decoded=INT16 if widens else INT8)


def _suits_winograd(linear: Linear, format: WeightFormat) -> bool:
    (filters,) = numbers(linear.weights.shape[-1:])
    is_few = filters < _FEWEST_FILTERS[format.decoded.itemsize]
    return is_few and image_behind(linear.node.operands[0]) is not None


class _Lowering:
    def __init__(
        self,
        graph: Graph,
        linears: Sequence[Linear],
        target: TargetMachine,
        format: WeightFormat,
        probe: Probe | None,
    ) -> None:
        self._target, self._format, self._probe = target, format, probe
        self._linears = {linear.node: linear for linear in linears}
        self._lookups = set(find_lookups(graph, self._linears.__contains__))
        self._sharing: dict[Value, list[Linear]] = {}  # by their left operand
        for linear in linears:
            self._sharing.setdefault(linear.node.operands[0], []).append(linear)
        # A language model's embeddings are often also, transposed, the weights of its last layer.
        self._tied = {
            _uncast(each.weights.operands[0]): each
            for each in linears
            if each.weights.op == Transpose((1, 0)) and isinstance(self._format_of(each), Dense)
            if len(self._parts(each)) == 1
        }

    def rule(self, b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if linear := self._linears.get(node):
            parts = (self._multiply(b, linear, operands[0], *part) for part in self._parts(linear))
            result = functools.reduce(b.add, parts)
        elif node in self._lookups and self._shrinks(node.operands[0]):
            result = self._look_up(b, node.operands[0], operands[1])
        else:
            return None
        assert isinstance(node.op, Primitive)
        return self._probe(b, result, b.emit(node.op, *operands)) if self._probe else result

    def _shrinks(self, table: Value) -> bool:
        is_narrow = _uncast(table).dtype.itemsize == self._format.dtype.itemsize == 2
        return not is_narrow or _uncast(table) in self._tied

    def _format_of(self, linear: Linear) -> WeightFormat:
        if linear.is_last and isinstance(self._format, Nibbles):  # nothing averages out its errors
            return format_of("int8", self._target)
        dtype = narrow_type(linear.node.operands[0])
        if self._format.dtype == INT16 and dtype is not None and self._prefers(dtype):
            own = lossless_format(linear.weights, self._target)
            return replace(own, decoded=dtype) if own.dtype == dtype else self._format
        return self._format

    def _prefers(self, dtype: DType) -> bool:
        """CPUs with AMX have made their vector instruction for bfloat16 a slow one."""
        return multiplies(dtype, self._target) and "amx-bf16" not in self._target.features

    def _parts(self, linear: Linear) -> list[tuple[int, int]]:
        """A long sum is cut up, or it would need coarser steps to fit int32."""
        (terms,) = numbers(linear.weights.shape[-2:-1])
        most = {1: _LONGEST_BYTE_ROW, 2: LONGEST_INT16_ROW}.get(
            self._format.decoded.itemsize, terms
        )
        even = -(-terms // -(-terms // most))
        even += -even % _PART_UNIT
        return [(start, min(even, terms - start)) for start in range(0, terms, even)]

    def _round(
        self, b: GraphBuilder, linear: Linear, start: int, count: int
    ) -> tuple[Basis, Rounded, Value]:
        """Returns the basis, the rounded weights and their panels, for these terms."""

        def columns(each: Linear) -> Value:
            return b.moveaxis(b.slice(remade(b, each.weights), -2, start, count), -1, -2)

        format, sharing = self._format_of(linear), self._sharing[linear.node.operands[0]]
        basis = basis_for(b, format, list(map(columns, sharing)))
        rounded = round_weights(b, columns(linear), format, basis)
        width = matmul_tile(self._target, FLOAT32.itemsize, linear.weights.shape[-1]).width
        terms = 1 if isinstance(format, Nibbles) else select_dot(format.decoded, self._target).terms
        return basis, rounded, dense_panels(b, b.moveaxis(rounded.stored, -1, -2), width, terms)

    def _multiply(self, b: GraphBuilder, linear: Linear, x: Value, start: int, count: int) -> Value:
        basis, rounded, panels = self._round(b, linear, start, count)
        format, x = rounded.format, b.slice(x, -1, start, count)
        dot = select_dot(format.decoded, self._target, lambda most: most >= largest_level(UINT8))

        def chosen(stack: Value) -> Value:
            return b.squeeze(b.emit(linear.choice, stack), [0]) if linear.choice else stack

        def per_column(each: Value) -> Value:
            return chosen(b.reshape(each, (*each.shape[:-2], 1, each.shape[-2])))

        op = PanelMatMul(linear.weights.shape[-1], format, dot)
        panels = b.broadcast_to(chosen(panels), (*x.shape[:-2], *panels.shape[-4:]))
        if is_float(dot.left):
            left = padded(b, narrowed(b, x, dot.left) or b.cast(x, dot.left), -1, dot.terms)
            return b.mul(b.emit(op, left, panels), per_column(rounded.scales))
        rows = basis.of_rows(b, x)
        quantized = b.emit(QuantizeRows(dot.left, basis.rotation), rows)
        sums = b.emit(op, b.slice(quantized, -1, 0, rows.shape[-1]), panels)
        if dot.left == UINT8:
            offsets = b.mul(b.reduce("sum", rounded.integers(b), [-1]), UNSIGNED_ZERO)
            sums = b.sub(sums, per_column(b.emit(Copy(), offsets)))
        scaled = b.mul(b.cast(sums, FLOAT32), per_column(rounded.scales))
        return b.mul(scaled, b.emit(RowScales(), quantized))

    def _look_up(self, b: GraphBuilder, table: Value, indices: Value) -> Value:
        (terms,) = numbers(table.shape[1:])
        if linear := self._tied.get(_uncast(table)):
            basis, (format, stored, scales), panels = self._round(b, linear, 0, terms)
            stored = b.moveaxis(unpacked(b, panels, stored.shape[::-1]), 0, 1)
        else:
            wide = b.cast(remade(b, table), FLOAT32)
            # Rows of int16 are bounded by their norms, which only a matmul needs.
            format = FORMATS["float16"] if self._format.dtype.itemsize == 2 else self._format
            basis = basis_for(b, format, [wide])
            _, stored, scales = round_weights(b, wide, format, basis)
            stored = b.emit(Copy(), stored)
        rows = Rounded(format, b.gather(stored, indices), b.gather(scales, indices))
        return b.cast(rows.restored(b, basis, terms), table.dtype)


def _uncast(x: Value) -> Value:
    return x.operands[0] if x.op == Cast(FLOAT32) else x
