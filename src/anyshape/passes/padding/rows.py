"""Where a tensor has the rows of a padded batch, and how it is packed to the live ones."""

from __future__ import annotations

from dataclasses import dataclass, replace

from anyshape.dims import Shape, Size, exact_quotient, product
from anyshape.graph import Node, Value
from anyshape.passes.factors import Factor, factors_behind
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import replaced
from anyshape.primitives.indexing import Gather, Reindex
from anyshape.primitives.views import behind_reshapes


@dataclass(frozen=True)
class Rows:
    """The factors that count a tensor's sequences and their positions. A batch of 1 has none.

    A packed tensor is one long sequence: it has the same axes, with 1 for the batch.
    """

    batch: Factor | None
    seq: Factor

    @staticmethod
    def within(x: Value, batch: Size, seq: Size, along: int | None = None) -> Rows | None:
        """A guess from sizes alone. A wrong one skips less, and nothing else."""
        shape = x.shape
        for axis in range(len(shape)) if along is None else [along]:
            others = [other for other, size in enumerate(shape) if size == batch and other != axis]
            if shape[axis] == seq and (batch == 1 or others):
                return Rows(None if batch == 1 else Factor(others[0], batch), Factor(axis, seq))
            if shape[axis] == batch * seq:
                if batch != seq and behind_reshapes(x).shape[:2] == (seq, batch):  # time-major
                    return Rows(Factor(axis, batch, outer=seq), Factor(axis, seq, inner=batch))
                return Rows(Factor(axis, batch, inner=seq), Factor(axis, seq, outer=batch))
        return None

    def behind(self, node: Node) -> list[Rows | None] | None:
        """The rows of each operand, if `node` works row by row. None is the same for all rows."""
        if isinstance(node.op, Gather) and node.operands[1].is_static:
            # One matmul often makes q, k and v, which a fixed index then tells apart.
            return None if node.operands[1].rank else [self._with_axis(node.op.axis), None]
        seqs = factors_behind(node, self.seq)
        batches = factors_behind(node, self.batch) if self.batch else [None] * len(node.operands)
        if not seqs or not batches:
            return None
        pairs = list(zip(batches, seqs, strict=True))
        if self.batch and any((batch is None) != (seq is None) for batch, seq in pairs):
            return None
        return [Rows(batch, seq) if seq else None for batch, seq in pairs]

    def _with_axis(self, axis: int) -> Rows:
        """The same rows, in a tensor that has one more axis."""

        def moved(factor: Factor) -> Factor:
            return replace(factor, axis=factor.axis + (factor.axis >= axis))

        return Rows(self.batch and moved(self.batch), moved(self.seq))

    def packed_shape(self, shape: Shape, count: Size) -> Shape:
        for factor, size in ((self.batch, 1), (self.seq, count)):
            if factor:
                rest = exact_quotient(shape[factor.axis], factor.extent)
                assert rest is not None
                shape = replaced(shape, factor.axis, rest * size)
        return shape

    def _digits(self, shape: Shape) -> tuple[list[Size], bool]:
        """`shape` as `[before, first, between, second, after]`, and whether the batch is first."""

        def before(factor: Factor) -> Size:
            return product(shape[: factor.axis]) * factor.outer

        def after(factor: Factor) -> Size:
            return product(shape[factor.axis + 1 :]) * factor.inner

        if self.batch is None:
            return [before(self.seq), 1, 1, self.seq.extent, after(self.seq)], True
        for first, second in ((self.batch, self.seq), (self.seq, self.batch)):
            between = exact_quotient(before(second), before(first) * first.extent)
            if between is not None:
                digits = [before(first), first.extent, between, second.extent, after(second)]
                return digits, first is self.batch
        raise AssertionError(f"{self} overlap in {shape}")

    def exposed(self, b: GraphBuilder, x: Value) -> Value:
        """`x` as `[before, between, batch, seq, after]`."""
        digits, is_batch_first = self._digits(x.shape)
        order = (0, 2, 1, 3, 4) if is_batch_first else (0, 2, 3, 1, 4)
        return b.transpose(b.reshape(x, digits), order)

    def _restored(self, b: GraphBuilder, x: Value, like: Shape, shape: Shape) -> Value:
        order = (0, 2, 1, 3, 4) if self._digits(like)[1] else (0, 3, 1, 2, 4)
        return b.reshape(b.transpose(x, order), shape)

    def spread(self, b: GraphBuilder, table: Value, shape: Shape) -> Value:
        """Broadcasts `table[batch, seq]` over the rows of `shape`."""
        before, _, between, _, after = self._digits(shape)[0]
        whole = b.broadcast_to(b.unsqueeze(table, [-1]), (before, between, *table.shape, after))
        return self._restored(b, whole, shape, shape)

    def pack(self, b: GraphBuilder, x: Value, live: Value) -> Value:
        """Keeps the rows that `live` lists, each as `sequence*seq + position`."""
        exposed = self.exposed(b, x)
        before, between, batch, seq, after = exposed.shape
        flat = b.reshape(exposed, (before, between, 1, batch * seq, after))
        kept = b.emit(Reindex(3), flat, live)
        return self._restored(b, kept, x.shape, self.packed_shape(x.shape, live.count))

    def unpack(self, b: GraphBuilder, x: Value, places: Value, count: Size, shape: Shape) -> Value:
        """`places[batch, seq]` has each row's number among the `count` packed ones, or else -1."""
        (before, _, between, _, after), is_batch_first = self._digits(shape)
        if is_batch_first:
            rows = b.reshape(x, (before, between, count, after))
        else:
            rows = b.transpose(b.reshape(x, (before, count, between, after)), (0, 2, 1, 3))
        return self._restored(b, b.emit(Reindex(2), rows, places), shape, shape)
