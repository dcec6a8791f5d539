"""Materialization: which values of a graph are in memory, in which buffers and layouts."""

from __future__ import annotations

from anyshape.dims import Shape, dense_strides
from anyshape.graph import Graph, Node, Value
from anyshape.loops import Buffer
from anyshape.primitives.base import Standalone
from anyshape.primitives.control import Control
from anyshape.primitives.indexing import Scatter
from anyshape.primitives.sources import Parameter
from anyshape.primitives.views import Copy, Transpose, behind_reshapes


class Materialization:
    """Implements `fusion.elements.Memory` for one graph."""

    def __init__(self, graph: Graph, users: dict[Value, list[Node]]) -> None:
        self.reasons: dict[Value, str] = {}  # why each computed value is stored and not inlined
        self.values: dict[Buffer, Value] = {}
        self._buffers: dict[Value, Buffer] = {}
        self._users = users
        self._outputs = set(graph.outputs)
        self._leaving = set(map(behind_reshapes, graph.outputs))
        self._graph = graph
        self._sources: dict[Value, tuple[str, ...]] = {}

    def store(self, value: Value, reason: str) -> None:
        self.reasons.setdefault(value, reason)

    def is_stored(self, value: Value) -> bool:
        return (
            value in self.reasons or value.op is None or isinstance(value.op, Control | Parameter)
        )

    def donor(self, value: Value) -> Value | None:
        """The temporary that the scatter `value` updates in place, if nothing else reads it."""
        if not isinstance(value.op, Scatter) or value in self._leaving:
            return None
        data = value.operands[0]
        is_spare = len(self._users[data]) == 1 and value.operands.count(data) == 1
        is_temporary = data in self.reasons and data not in self._leaving and not data.is_static
        return data if is_spare and is_temporary else None

    def buffer(self, value: Value) -> Buffer:
        while donor := self.donor(value):
            value = donor
        if value not in self._buffers:
            self._buffers[value] = Buffer(value.dtype, value.name)
            self.values[self._buffers[value]] = value
        return self._buffers[value]

    def strides(self, value: Value) -> Shape:
        """The layout: row-major, or as the only user transposes it, if rows stay contiguous."""
        users = self._users[value]
        op = users[0].op if len(users) == 1 else None
        is_free = not (
            value.op is None
            or isinstance(value.op, Control | Standalone | Copy | Parameter)
            or value in self._outputs
        )
        if is_free and isinstance(op, Transpose) and op.order[-1] == value.rank - 1:
            strides = dense_strides(users[0].results[0].shape)
            return tuple(strides[axis] for axis in op.inverse)
        return dense_strides(value.shape)

    def sources(self, value: Value) -> tuple[str, ...]:
        if not self._sources:
            self._sources = {x: (x.name,) if x.name else () for x in self._graph.inputs}
            for node in self._graph.nodes:
                names = dict.fromkeys(name for x in node.operands for name in self._sources[x])
                self._sources.update(dict.fromkeys(node.results, tuple(names)))
        return self._sources[value]
