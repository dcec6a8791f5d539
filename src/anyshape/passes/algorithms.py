"""Chooses the algorithm of the primitives for which a CPU and a device need different ones.

A CPU has a template for each that runs through a row in order. A device has many slow threads, so
it gets whole-tensor operations, which do more work in fewer steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anyshape import dims
from anyshape.dims import Size
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.indexing import position_of_extreme
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT64, INT64, is_float
from anyshape.loops.functions import REDUCTIONS
from anyshape.loops.kernels import SORTED_RUN
from anyshape.loops.row_kernels import overlap
from anyshape.passes.forests import forest_by_levels
from anyshape.passes.fourier import transform_on_cpu, transform_on_device
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.primitives import GraphBuilder, build_loop
from anyshape.primitives.forest import Forest
from anyshape.primitives.fourier import Fourier
from anyshape.primitives.reductions import Cumulative, Scan
from anyshape.primitives.regions import Turn
from anyshape.primitives.selection import ArgSort, Suppress, TruePositions
from anyshape.target import TargetMachine

_LONGEST_UNROLLED_SCAN = 6


def choose_algorithms(graph: Graph, target: TargetMachine) -> Graph:
    if not (target.device and target.device.is_gpu):
        return _replace(graph, _ON_A_DEVICE if target.device else _ON_A_CPU)
    graph = _replace(graph, _ON_A_DEVICE | {Forest: partial(forest_by_levels, has_float64=True)})
    return _replace(graph, {ArgSort: _sort_by_merging})  # last, since other algorithms sort too


def _replace(graph: Graph, table: _Table) -> Graph:
    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        return table[type(node.op)](b, node.op, *operands) if type(node.op) in table else None

    def rule_for(region: Graph) -> Rule | None:
        return rule if any(type(node.op) in table for node in region.nodes) else None

    return rewrite(graph, rule_for, adds_guards=True)


def _scan_columns(b: GraphBuilder, op: Cumulative, x: Value) -> Value:
    if x.shape[op.axis] in range(1, _LONGEST_UNROLLED_SCAN + 1):
        return _scan_unrolled(b, op, x)
    columns = b.reshape(x, (*x.shape[: op.axis + 1], dims.product(x.shape[op.axis + 1 :])))
    return b.reshape(b.emit(Scan(op.kind), columns), x.shape)


def _scan_unrolled(b: GraphBuilder, op: Cumulative, x: Value) -> Value:
    """Elementwise work fuses, and takes many short rows at once. It rounds as `Scan` does."""
    length, rounds = x.shape[op.axis], is_float(x.dtype) and op.kind in ("sum", "prod")
    wide, places = b.cast(x, FLOAT64 if rounds else x.dtype), b.iota(length, op.axis, x.rank)
    total = b.broadcast_to(b.slice(wide, op.axis, 0, 1), x.shape)
    for step in range(1, dims.estimate(length)):
        joined = b.apply(REDUCTIONS[op.kind], total, b.slice(wide, op.axis, step, 1))
        total = b.where(b.apply("lt", places, step), total, joined)
    return b.cast(total, x.dtype)


def _least_by_reductions(b: GraphBuilder, op: ArgSort, keys: Value) -> Value | None:
    return position_of_extreme(b, "min", keys, keys.rank - 1) if op.count == 1 else None


def _sort_by_merging(b: GraphBuilder, op: ArgSort, keys: Value) -> Value | None:
    is_short = b.facts.interval(keys.shape[-1]).high <= SORTED_RUN
    return None if is_short else b.emit(ArgSort(op.count, merges=True), keys)


def _scatter_positions(b: GraphBuilder, op: TruePositions, mask: Value) -> Value:
    # Slot 0 takes the positions that are false, and is then cut off.
    slots = b.where(mask, b.cumulative("sum", b.cast(mask, INT64), 0), 0)
    positions = b.scatter(b.full((op.count + 1,), 0, INT64), [slots], b.iota(mask.count))
    return b.slice(positions, 0, 1, op.count)


def _suppress_in_turns(b: GraphBuilder, op: Suppress, keys: Value, *others: Value) -> Value:
    """Each turn of a loop picks the next box of every image and class at once."""
    *boxes, allowed = others
    candidates = (Formula(b, keys) < np.iinfo(keys.dtype).max).to(INT64).reduce("sum", 2)
    width = b.item(candidates.reduce("max", 0, 1).max(0).value, 0, keys.shape[2])
    order = b.argsort(keys, 2, width)
    edges = [b.gather(edge, order, 1, batch_dims=1) for edge in boxes]

    def pick(r: GraphBuilder, _: Size, states: list[Value]) -> Turn:
        left, ranks = Formula(r, states[0]), Formula(r, r.iota(width))
        best = left.choose(ranks, width).reduce("min", 2)
        place, *chosen = (r.gather(x, best.min(width - 1).value, 2, 2) for x in (order, *edges))
        ratio = Formula(r, overlap(r.apply, edges, chosen, r.scalar(0, allowed.dtype)))
        left = left & (ranks > best) & ~(ratio > allowed)
        picked = r.squeeze((best < width).choose(place, -1).value, [2])
        return left.reduce("max", 0, 1, 2).value, [left.value], [picked]

    alive = (candidates > b.iota(width)).value
    picks = b.moveaxis(build_loop(b, dims.minimum(op.count, width), [alive], pick)[1], 0, -1)
    return b.pad(picks, 2, 0, op.count - picks.shape[2], -1)


_Table = dict[Any, Callable[..., Value | None]]
_ON_A_CPU: _Table = {
    ArgSort: _least_by_reductions,
    Cumulative: _scan_columns,
    Fourier: transform_on_cpu,
}
_ON_A_DEVICE: _Table = {
    ArgSort: _least_by_reductions,
    Forest: forest_by_levels,
    Fourier: transform_on_device,
    Suppress: _suppress_in_turns,
    TruePositions: _scatter_positions,
}
