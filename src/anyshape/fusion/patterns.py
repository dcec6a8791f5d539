"""Pattern matching for templates: matmul epilogues and attention."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import is_float
from anyshape.primitives.linear_quantization import dequantizes_bytes
from anyshape.primitives.matmul import MatMul, VisibleKeys
from anyshape.primitives.pointwise import Cast, Pointwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import Broadcast, Reshape

_LONGEST_CHAIN = 48


@dataclass(frozen=True)
class Attention:
    """`result = weights @ v`, where each row of `weights` comes from that row of `scores`.

    No softmax is looked for. Masks, scales, soft caps and NaN guards are all just row-wise work,
    so every exporter's spelling fits.
    """

    scores: Value
    chain: tuple[Value, ...]  # all that follows from the scores, ending in the weights
    result: Value


class Patterns:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.users = graph.users()
        self._outputs = set(graph.outputs)
        self._position = {node: n for n, node in enumerate(graph.nodes)}

    def _closed_chains(self, start: Value, joins: Callable[[Node], bool]) -> Iterator[list[Value]]:
        """Ever longer chains of nodes after `start`, of which only the last is used elsewhere."""
        chain: list[Value] = []
        waiting: list[int] = []
        last = start
        while len(chain) < _LONGEST_CHAIN and last not in self._outputs:
            for user in self.users[last]:
                if self._position[user] not in waiting:
                    heapq.heappush(waiting, self._position[user])
            if not waiting or not joins(node := self._graph.nodes[heapq.heappop(waiting)]):
                return
            last = node.results[0]
            chain.append(last)
            if not waiting:
                yield list(chain)

    def epilogue(self, matmul: Value, claimed: Set[Value]) -> list[Value]:
        """The longest pointwise chain after `matmul` with one result that is no widening cast."""

        def joins(node: Node) -> bool:
            return isinstance(node.op, Pointwise) and node.results[0] not in claimed

        def widens(x: Value) -> bool:
            is_cast = isinstance(x.op, Cast) or dequantizes_bytes(x)
            return is_cast and x.dtype.itemsize > x.operands[0].dtype.itemsize

        chains = (chain for chain in self._closed_chains(matmul, joins) if not widens(chain[-1]))
        return max(chains, key=len, default=[])

    def attentions(self) -> list[Attention]:
        found: list[Attention] = []
        claimed: set[Value] = set()
        for node in self._graph.nodes:
            if _is_between_activations(node) and (
                match := self._attention(node.results[0], claimed)
            ):
                found.append(match)
                claimed.update(match.chain, [match.scores, match.result])
        return found

    def _attention(self, scores: Value, claimed: Set[Value]) -> Attention | None:
        def joins(node: Node) -> bool:
            return _keeps_rows(node) and node.results[0] not in claimed

        chain = max(self._closed_chains(scores, joins), key=len, default=[])
        if not any(isinstance(value.op, Reduce) for value in chain):
            return None
        weights, users = chain[-1], self.users[chain[-1]]
        if len(users) != 1 or weights in self._outputs or not _is_between_activations(users[0]):
            return None
        (result,) = users[0].results
        is_compatible = weights.shape == scores.shape and result.dtype == scores.dtype
        fits = is_compatible and users[0].operands[1] is not weights
        return (
            Attention(scores, tuple(chain), result)
            if fits and claimed.isdisjoint([scores, result])
            else None
        )


def attention_matmuls(graph: Graph) -> set[Value]:
    """The two products of each attention, which passes over plain matmuls must leave alone."""
    return {x for match in Patterns(graph).attentions() for x in (match.scores, match.result)}


def _is_between_activations(node: Node) -> bool:
    if not isinstance(node.op, MatMul):
        return False
    a, b = node.operands
    return is_float(a.dtype) and not b.is_weight and 0 not in (*a.shape, *b.shape)


def _keeps_rows(node: Node) -> bool:
    """Whether each row of the result needs only the row of the same number in the operands."""
    if not isinstance(node.op, Reduce | Broadcast | Reshape):
        return isinstance(node.op, Pointwise | VisibleKeys)
    before, after = node.operands[0].shape, node.results[0].shape
    if isinstance(node.op, Reshape):
        return before[-1:] == after[-1:]
    return before[:-1] == after[:-1]
