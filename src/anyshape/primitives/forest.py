"""The primitive for an ensemble of decision trees."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.dims import Facts
from anyshape.graph import Array, TensorType
from anyshape.graph.dtypes import FLOAT64
from anyshape.loops import Buffer, Kernel, Load, Nest
from anyshape.loops.functions import FUNCTIONS, REDUCTIONS, identity_of
from anyshape.loops.row_kernels import CHILD, FEATURE, LOW, SPAN, ForestKernel
from anyshape.primitives.base import Site, Standalone, numbers


@dataclass(frozen=True)
class Forest(Standalone):
    """Takes each row down each tree, and combines the votes of its leaves in the trees' order.

    The operands are integer `keys[rows, features]` and three constants, which are trusted:

    - `nodes[count, 4]`, the roots first. A row goes on to a node's CHILD if its key at FEATURE is
      at most SPAN above LOW, in unsigned arithmetic, and else to the node after that child. A child
      lies after its parent. A leaf is its own child, spans all keys, and has its vote in LOW.
    - `votes[count, width]`, the weights of each vote.
    - `firsts[count]`, the first of the `width` targets that each vote is for.

    Sums are in float64: ten of twenty votes of 0.05 must be a tie, as they are for scikit-learn.
    """

    kind: str  # sum, min or max
    trees: int
    depth: int
    targets: int

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        keys, nodes, votes, _ = operands
        assert keys.dtype == nodes.dtype
        return TensorType(votes.dtype, (keys.shape[0], self.targets))

    def evaluate(self, *operands: Array) -> Array:
        keys, nodes, votes, firsts = operands
        rows, unsigned = np.arange(len(keys))[:, None], f"u{keys.itemsize}"
        places = np.broadcast_to(np.arange(self.trees), (len(keys), self.trees))
        for _ in range(self.depth):
            node = nodes[places]
            above = (keys[rows, node[..., FEATURE]] - node[..., LOW]).view(unsigned)
            places = node[..., CHILD] + (above > node[..., SPAN].view(unsigned))
        totals = np.full((len(keys), self.targets), identity_of(self.kind, FLOAT64), FLOAT64)
        combine = FUNCTIONS[REDUCTIONS[self.kind]].on_arrays
        for vote in nodes[places, LOW].T:
            voted = rows, firsts[vote, None] + np.arange(votes.shape[1])
            totals[voted] = combine(totals[voted], votes[vote])
        return totals.astype(votes.dtype)

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        terms, (keys, _, votes, _) = site.terms, site.operands
        row = terms.axis(keys.shape[0], set())
        feature = terms.axis(keys.shape[1], {row})
        key = site.read(0, (row.size, feature.size))
        store = terms.store(Buffer(keys.dtype, "keys"), feature.size, key, (row, feature))

        def table(operand: int) -> Buffer:
            first = site.read(operand, [0] * len(site.operands[operand].shape))
            assert isinstance(first, Load) and first.offset == 0
            return first.buffer

        width, features = numbers([votes.shape[1], keys.shape[1]])
        counts = self.trees, self.depth, self.targets, width, features
        buffers = table(1), table(2), table(3), result
        return ForestKernel(self.kind, *counts, row, Nest((feature,), (store,)), *buffers)
