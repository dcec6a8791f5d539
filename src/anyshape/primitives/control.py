"""Primitives that the host program runs: they branch, loop, or learn sizes from data.

`types` are the results as the operation yields them. Each of `learned` is the size of some
axis there, and is bound to the size that the axis turns out to have.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from anyshape.dims import Size, Symbol
from anyshape.graph import Array, Graph, TensorType, Value
from anyshape.loops import Buffer, Kernel
from anyshape.primitives.base import Primitive

if TYPE_CHECKING:
    from anyshape.primitives.builder import GraphBuilder
    from anyshape.tiling.targets import KernelTarget


@dataclass(frozen=True, eq=False)
class Control(Primitive):
    types: tuple[TensorType, ...]
    learned: tuple[Symbol, ...]

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.learned

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if nothing reads its results."""
        inner = (node.op for region in self.regions for node in region.nodes)
        return any(isinstance(op, Control) and op.has_effect for op in inner)

    def native_operands(self, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        """Returns the operands that compiled code needs in memory."""
        return operands


@dataclass(frozen=True, eq=False)
class Item(Control):
    """Binds its one symbol to an int64 scalar. It has no results."""


@dataclass(frozen=True, eq=False)
class If(Control):
    """Runs `then` unless `test` is 0. The operands are the inputs of both regions in turn."""

    test: Size
    then: Graph
    otherwise: Graph

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def with_regions(self, regions: tuple[Graph, ...]) -> Self:
        return dataclasses.replace(self, then=regions[0], otherwise=regions[1])


@dataclass(frozen=True, eq=False)
class Loop(Control):
    """Runs `body` at most `limit` times, with `iteration` counting from 0.

    The operands are the body's inputs, of which the first `states` are carried. The body returns
    whether to go on, the next states, and values to stack. The results are the last states and
    the stacks. A learned size of a state is bound anew for each iteration. The results at
    the positions `joined` are not stacks but concatenations, of vectors of any lengths.
    """

    limit: Size
    iteration: Symbol
    states: int
    body: Graph
    joined: tuple[int, ...] = ()

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_regions(self, regions: tuple[Graph, ...]) -> Self:
        return dataclasses.replace(self, body=regions[0])

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (*self.learned, self.iteration)


@dataclass(frozen=True, eq=False)
class OperatorCall(Control):
    """A kit operator whose code depends on the target. The first pass replaces it by `lower`."""

    name: str
    reference: Callable[..., Sequence[Array]]
    lower: Callable[[GraphBuilder, Sequence[Value], KernelTarget], Sequence[Value]]
    call: tuple[Any, Mapping[str, Any]]  # the operator's definition, and its arguments by name

    @property
    def attributes(self) -> dict[str, Any]:
        return {"name": self.name}


@dataclass(frozen=True, eq=False)
class WrittenKernel(Control):
    """An operator's own kernel. `buffers` are its operands, results and workspaces, in turn.

    It reads the first `reads` operands. The others are those of `reference`, for the interpreter.
    """

    kernel: Kernel
    buffers: tuple[Buffer, ...]
    workspace_bytes: tuple[Size, ...]
    sizes: tuple[Size, ...]  # those that the kernel takes from the host
    reads: int
    reference: Callable[..., Sequence[Array]]

    def native_operands(self, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        return operands[: self.reads]


@dataclass(frozen=True, eq=False)
class Fallback(Control):
    """An operator without a lowering: Python runs it, and `stats.fallbacks` lists `name`."""

    name: str
    function: Callable[..., Sequence[Array]]
    is_pure: bool = True  # else it may raise, or draw from a generator that others share
    assumes_sizes: bool = False  # a result of another size than declared breaks an assumption

    @property
    def has_effect(self) -> bool:
        return not self.is_pure
