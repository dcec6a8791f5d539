"""Fused attention, as in FlashAttention: scores exist a block at a time, never in memory.

Any row-wise work fits: each of its reductions is a pass over the keys that computes the scores
again. A softmax needs one pass: online softmax rescales the sums whenever the maximum grows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from anyshape.backends.triton import scalars
from anyshape.backends.triton.indices import Run
from anyshape.backends.triton.matmul import dot, operand, side_for
from anyshape.backends.triton.points import Accumulator, Point, Tile
from anyshape.backends.triton.routines import Routine, Scene, Writer
from anyshape.backends.triton.softmax import Softmax, find_softmax
from anyshape.backends.triton.values import Value, Variable
from anyshape.loops import Load
from anyshape.loops.block_kernels import BlockAttentionKernel
from anyshape.loops.terms import axes_of
from anyshape.tiling.blocks import attention_block


def attention_routines(kernel: BlockAttentionKernel, scene: Scene) -> Iterator[Routine]:
    element_bytes = max(hook.stores[0].dtype.itemsize for hook in (kernel.q, kernel.v))
    widest = max(scene.most([kernel.depth]), scene.most([kernel.column]))
    block = attention_block(scene.device, element_bytes, widest)
    rows, keys = side_for(scene, kernel.row, block.rows), side_for(scene, kernel.key, block.keys)
    depth, columns = (side_for(scene, axis, block.width) for axis in (kernel.depth, kernel.column))
    writer = Writer(scene, "attention", 2)
    tiles = Tile(kernel.batch), Tile([kernel.column], columns, 1), Tile([kernel.row], rows)
    with Point(writer, keys, keys).tiled(*tiles) as point:
        template = _Template(kernel, point, rows, keys, depth, columns)
        softmax = find_softmax(kernel.weigh.stores[0].operands[0], kernel.key, kernel.scores)
        result = template.with_online_softmax(softmax) if softmax else template.in_passes()
        point.given[kernel.tile] = lambda *_: result
        point.run(kernel.epilogue.stores)
    tuning = {"warps": block.warps, "stages": block.stages, "registers": block.registers}
    yield writer.finish((), **tuning, contracts=True, flushes=True)


def _exp(x: Value) -> Value:
    """`exp(x)` through `exp2`, which takes two instructions in float32."""
    return x.fn.map("tl.exp2", x * math.log2(math.e))


def _finite(peak: Value) -> Value:
    """The shift for the logits: their maximum, or 0 while every key so far is masked."""
    return peak.fn.where(peak.eq(-math.inf), 0, peak)


@dataclass
class _Template:
    kernel: BlockAttentionKernel
    point: Point
    rows: int
    keys: int
    depth: int
    columns: int

    def __post_init__(self) -> None:
        kernel = self.kernel
        self.fn, self.type = self.point.fn, scalars.register_type(kernel.tile.dtype)
        self.point.given[kernel.scores] = self._scores
        self.point.hoist([*kernel.q.stores, *kernel.k.stores, *kernel.v.stores], [])

    def _scores(self, point: Point, load: Load) -> Value:
        """The scores of the keys at the load's offset: a line of keys, or a single one."""
        kernel, position = self.kernel, point.size(load.offset)
        is_line = position.shape == (1, self.keys)
        keys = Run(
            (kernel.key,), position.spread((1, self.keys)), point.mask(axes_of([load.offset]))
        )
        total = Variable(self.fn.constant(0, self.type, (self.rows, self.keys)))
        with point.starts(kernel.depth, self.depth) as first:
            across, down = (point.run_at([kernel.depth], first, self.depth, d) for d in (1, 0))
            q = operand(point.at(across), kernel.q, kernel.depth)
            total.set(dot(q, operand(point.at(keys, down), kernel.k, kernel.depth), total.get()))
        return total.get() if is_line else scalars.fold("max", total.get())

    def _values(self, first: Value) -> Value:
        kernel, point = self.kernel, self.point
        down = point.run_at([kernel.key], first, self.keys, 0)
        return operand(point.at(down), kernel.v, kernel.key)

    def _keys_at(self, first: Value) -> Point:
        return self.point.at(self.point.run_at([self.kernel.key], first, self.keys, 1))

    def _visible_end(self) -> Value | None:
        """The end of the keys that any row of the block sees, if the graph has worked it out."""
        if self.kernel.visible is None:
            return None
        ends = self.point.value(self.kernel.visible.stores[0].operands[0])
        return scalars.fold(
            "max", self.fn.where(self.point.runs[self.kernel.row].mask, ends, 0), whole=True
        )

    def in_passes(self) -> Value:
        kernel, point = self.kernel, self.point
        point.hoist(kernel.weigh.stores, [kernel.key, kernel.column])
        total = Variable(self.fn.constant(0, self.type, (self.rows, self.columns)))
        with point.starts(kernel.key, self.keys) as first:
            weights = operand(self._keys_at(first), kernel.weigh, kernel.key)
            total.set(dot(weights, self._values(first), total.get()))
        return total.get()

    def with_online_softmax(self, softmax: Softmax) -> Value:
        kernel, point, fn = self.kernel, self.point, self.fn
        point.hoist([softmax.logits], [kernel.key, kernel.column])
        line = fn.lanes(self.keys, 1, 2)
        others = {term: Accumulator(point, term, line) for term in softmax.other_reductions}
        peak = Variable(fn.constant(-math.inf, self.type, (self.rows, 1)))
        mass = Variable(fn.constant(0, self.type, (self.rows, 1)))
        total = Variable(fn.constant(0, self.type, (self.rows, self.columns)))
        end = None if others else self._visible_end()
        with point.starts(kernel.key, self.keys, stop=end) as first:
            inner = self._keys_at(first)
            logits = fn.where(inner.runs[kernel.key].mask, inner.value(softmax.logits), -math.inf)
            before = peak.get()
            after = scalars.combine("max_number", before, scalars.fold("max_number", logits))
            shift = _finite(after)
            weights, decay = _exp(logits - shift), _exp(before - shift)
            values = self._values(first)
            total.set(dot(weights.to(values.type), values, total.get() * decay))
            mass.set(mass.get() * decay + scalars.fold("sum", weights))
            peak.set(after)
            for other in others.values():
                other.add(inner)
        point.values |= {term: other.result() for term, other in others.items()}
        point.values[softmax.peak] = peak.get()
        # This converts our shift to the graph's. It is infinite if the graph does not guard against
        # fully masked rows.
        unit = _exp(_finite(peak.get()) - point.value(softmax.shift))
        point.values[softmax.mass] = mass.get() * unit
        factor = softmax.factor(point, unit)
        # A guard may zero the weights of a row whose sums are NaN. No keys give zeros too.
        is_zero = factor.eq(0) | (point.size(kernel.key.extent) < 1)
        return fn.where(is_zero, 0, total.get() * factor)
