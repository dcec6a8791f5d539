"""The values of a kernel: a graph of pure terms over loop axes.

A term says what is computed, and its view says along which axes it varies. Where it is computed
follows from that: the schedule puts each term in the outermost loop that binds its axes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from anyshape.dims import Size, Symbol, symbols_of
from anyshape.graph import DType
from anyshape.loops.views import Axis, View

When = tuple[Size, ...]  # holds where each size is >= 0
T = TypeVar("T")


@dataclass(eq=False)
class Buffer:
    """Memory that a kernel reads or writes, addressed in elements."""

    dtype: DType
    name: str = ""


@dataclass(frozen=True)
class Failure:
    """Why a run may fail inside a kernel. `reason` may mention `{value}` and `{limit}`."""

    origin: str
    reason: str
    inputs: tuple[str, ...]  # the model's inputs that the bad value is made from


@dataclass(eq=False, repr=False)
class Term:
    """A value in a kernel. `view` is None only while a kernel is being built by hand."""

    dtype: DType
    view: View | None
    operands: tuple[Term, ...]

    @property
    def axes(self) -> frozenset[Axis]:
        return self.view.axis_set if self.view else frozenset()

    @property
    def sizes(self) -> tuple[Size, ...]:
        """The index expressions that the term evaluates."""
        return ()

    @property
    def inputs(self) -> tuple[Term, ...]:
        """The operands, and the terms that its index expressions read."""
        return (*self.operands, *self._positions)

    @cached_property
    def _positions(self) -> list[Term]:
        return loaded_positions(self.sizes)


@dataclass(eq=False, repr=False)
class Literal(Term):
    value: int | float


@dataclass(eq=False, repr=False)
class Index(Term):
    """An index expression as an int64 value."""

    size: Size

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.size,)


@dataclass(eq=False, repr=False)
class Test(Term):
    """Whether `when` holds."""

    __test__ = False  # not for pytest
    when: When

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.when


@dataclass(eq=False, repr=False)
class Load(Term):
    """A masked load: where `when` does not hold, it gives zero and does not touch memory."""

    buffer: Buffer
    offset: Size
    when: When

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.offset, *self.when)


@dataclass(eq=False, repr=False)
class Address(Load):
    """The int64 address of a run of `length` elements: of zeros, where `when` does not hold."""

    length: int


@dataclass(eq=False, repr=False)
class Padding(Term):
    """The int64 address of `length` elements that are all `fill`."""

    element: DType
    length: int
    fill: int | float


@dataclass(eq=False, repr=False)
class Store(Term):
    """A masked store: it writes its operand where `when` holds."""

    buffer: Buffer
    offset: Size
    when: When

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.offset, *self.when)


@dataclass(eq=False, repr=False)
class Apply(Term):
    function: str


@dataclass(eq=False, repr=False)
class Convert(Term):
    pass


@dataclass(eq=False, repr=False)
class Reinterpret(Term):
    pass


@dataclass(eq=False, repr=False)
class Broadcast(Term):
    """Its operand, repeated along the axes that the operand lacks."""


@dataclass(eq=False, repr=False)
class Reduce(Term):
    kind: str
    axis: Axis


@dataclass(eq=False, repr=False)
class Checked(Term):
    """A run-time check on (value, ok). Unless ok, it gives 1, and fails the run if `when` holds."""

    failure: Failure
    limit: Size
    when: When = field(default=())

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.limit, *self.when)


class Indirect(Symbol):
    """An int64 term inside an index expression: a position that a gather has loaded."""

    __slots__ = ("term",)
    term: Term

    @classmethod
    def of(cls, term: Term, ordinal: int, size: Size | None) -> Indirect:
        lower, upper = (None, None) if size is None else (0, size - 1)
        symbol = cls()._define(f"t{ordinal}", lower, upper, born=0)
        symbol.term = term
        return symbol


def loaded_positions(sizes: Iterable[Size]) -> list[Term]:
    """The terms that any of `sizes` reads as an `Indirect`, in the same order in every process."""
    found = {s for size in sizes for s in symbols_of(size) if isinstance(s, Indirect)}
    return [symbol.term for symbol in sorted(found, key=lambda symbol: symbol.order)]


def axes_of(sizes: Iterable[Size]) -> frozenset[Axis]:
    """The loop axes that any of `sizes` depends on."""
    found: set[Axis] = set()
    for size in sizes:
        for symbol in symbols_of(size):
            if isinstance(symbol, Axis):
                found.add(symbol)
            elif isinstance(symbol, Indirect):
                found |= symbol.term.axes
    return frozenset(found)


def postorder(roots: Iterable[T], inputs: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable from `roots`, each after its inputs."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[tuple[Any, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        for item in stack[-1][1]:
            if item not in seen:
                seen.add(item)
                stack.append((item, iter(inputs(item))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def walk(roots: Iterable[Term]) -> list[Term]:
    return postorder(roots, lambda term: term.inputs)
