"""Which values of a graph are in memory, in which buffers, and in which layouts."""

from __future__ import annotations

from anyshape.dims import Shape, dense_strides
from anyshape.graph import Graph, Node, Value
from anyshape.loops import Buffer
from anyshape.primitives.base import Standalone
from anyshape.primitives.control import Control
from anyshape.primitives.views import Copy, Reshape, Transpose


def behind_reshapes(value: Value) -> Value:
    """The value whose dense memory also serves as `value`."""
    while isinstance(value.op, Reshape):
        value = value.operands[0]
    return value


class Storage:
    """`passes.elements.Memory` for one graph."""

    def __init__(self, graph: Graph, users: dict[Value, list[Node]]) -> None:
        self.reasons: dict[Value, str] = {}  # why each computed value is stored and not inlined
        self.values: dict[Buffer, Value] = {}
        self._buffers: dict[Value, Buffer] = {}
        self._users = users
        self._outputs = set(graph.outputs)
        self._graph = graph
        self._sources: dict[Value, tuple[str, ...]] = {}

    def store(self, value: Value, reason: str) -> None:
        self.reasons.setdefault(value, reason)

    def is_stored(self, value: Value) -> bool:
        return value in self.reasons or value.op is None or isinstance(value.op, Control)

    def buffer(self, value: Value) -> Buffer:
        if value not in self._buffers:
            self._buffers[value] = Buffer(value.dtype, value.name)
            self.values[self._buffers[value]] = value
        return self._buffers[value]

    def strides(self, value: Value) -> Shape:
        """Row-major, or as its only user transposes it, if that keeps rows contiguous."""
        users = self._users[value]
        op = users[0].op if len(users) == 1 else None
        is_free = not (
            value.op is None
            or isinstance(value.op, Control | Standalone | Copy)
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
