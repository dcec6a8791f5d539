"""The graph IR's data structures: typed SSA values, nodes, graphs and modules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Self

from anyshape.dims import Expr, Facts, Shape, Size, Symbol, product, symbols_of
from anyshape.graph.dtypes import Array, DType


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def bytes(self) -> Size:
        return product(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Op:
    """What a node does. Subclasses are frozen dataclasses whose fields are the attributes."""

    @property
    def regions(self) -> tuple[Graph, ...]:
        return ()

    def with_regions(self, regions: tuple[Graph, ...]) -> Self:
        return self

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The symbols whose values a run learns at this node."""
        return ()

    @property
    def attributes(self) -> dict[str, Any]:
        return vars(self)

    def map_sizes(self, change: Callable[[Expr], Size]) -> Self:
        """This operation with each symbolic size among its attributes changed."""
        changed = {
            name: new
            for name, value in self.attributes.items()
            if type(value) in (tuple, Expr) and (new := _mapped(value, change)) != value
        }
        return dataclasses.replace(self, **changed) if changed else self  # type: ignore[type-var]


def _mapped(value: Any, change: Callable[[Expr], Size]) -> Any:
    if type(value) is tuple:
        return tuple([x if type(x) is int else _mapped(x, change) for x in value])
    return change(value) if type(value) is Expr else value


class Kind(IntEnum):
    """What a value depends on. A result has the highest kind among its operands."""

    CONSTANT = 0  # constants alone, so one evaluation serves every call
    PARAMETER = 1  # live weights too: its shape is fixed, but each call must read it anew
    ACTIVATION = 2  # a call's inputs or sizes


@dataclass(eq=False, repr=False)
class Value:
    """A tensor. `contents` holds its elements if they are known: numbers, or sizes as objects."""

    type: TensorType
    producer: Node | None = None
    contents: Array | None = None
    name: str = ""
    kind: Kind = Kind.ACTIVATION

    @property
    def is_static(self) -> bool:
        """Whether init can compute it."""
        return self.kind == Kind.CONSTANT

    @property
    def is_weight(self) -> bool:
        """Whether it follows from the model's weights alone, be they frozen or live."""
        return self.kind != Kind.ACTIVATION

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def count(self) -> Size:
        return product(self.type.shape)

    @property
    def constant(self) -> Array | None:
        """The contents, if they are the same in every call."""
        return None if self.contents is None or self.contents.dtype == object else self.contents

    @property
    def op(self) -> Op | None:
        return self.producer.op if self.producer else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.producer.operands if self.producer else ()

    def __repr__(self) -> str:
        return f"<{self.name or type(self.op).__name__}: {self.type}>"


@dataclass(eq=False, repr=False)
class Node:
    op: Op
    operands: tuple[Value, ...]
    origin: str  # the node of the source model, as errors name it; if merged, one on each line
    results: tuple[Value, ...] = ()

    @property
    def origins(self) -> list[str]:
        return self.origin.split("\n")

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that a run must know before this node."""
        sizes = [size for value in (*self.operands, *self.results) for size in value.type.shape]

        def note(size: Size) -> Size:
            sizes.append(size)
            return size

        self.op.map_sizes(note)
        found = [symbols_of(size) for size in sizes if type(size) is not int]
        free = [region.free_symbols for region in self.op.regions]
        return frozenset().union(*found, *free).difference(self.op.binds)


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in topological order. A region gets all its tensors through `inputs`."""

    facts: Facts
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @property
    def free_symbols(self) -> set[Symbol]:
        used = {symbol for guard in self.facts.guards for symbol in guard.condition.symbols}
        used.update(s for value in self.outputs for size in value.shape for s in symbols_of(size))
        for node in self.nodes:
            used |= node.symbols
        return used.difference(symbol for node in self.nodes for symbol in node.op.binds)

    def users(self) -> dict[Value, list[Node]]:
        """The distinct nodes that read each value, in order."""
        users: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
            users.update((result, []) for result in node.results)
        return users


@dataclass(frozen=True)
class Module:
    """A whole model: its graph and how callers see it.

    Each size in `input_types` is a number that the call must match, or a lone symbol. The first
    axis with a symbol binds it, and later ones are assumed to agree.

    If there are live `parameters`, the last input is an int64 vector of their addresses.
    """

    graph: Graph
    input_names: tuple[str, ...]
    input_types: tuple[TensorType, ...]
    output_names: tuple[str, ...]
    parameters: tuple[TensorType, ...] = ()
