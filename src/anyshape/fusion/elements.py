"""Producer inlining: lowers an element of a value to terms, through all unmaterialized values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Protocol

from anyshape.dims import Facts, Shape, Size, dense_strides, flatten, le, lt
from anyshape.fusion.domains import Body, nest_over
from anyshape.graph import TensorType, Value
from anyshape.loops import Axis, Buffer, Failure, Nest, Store, Term, TermBuilder, When
from anyshape.loops.terms import axes_of, loaded_positions
from anyshape.primitives.base import Fusible
from anyshape.primitives.views import Concat

# A value that is read at more indices than this is materialized, which also bounds the time to
# lower.
_MOST_PLACES = 8


class Memory(Protocol):
    """Which values are materialized, and where."""

    def is_stored(self, value: Value) -> bool: ...

    def buffer(self, value: Value) -> Buffer: ...

    def strides(self, value: Value) -> Shape: ...

    def sources(self, value: Value) -> tuple[str, ...]:
        """The names of the model's inputs that `value` is computed from."""


class MustStoreError(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


class Elements:
    """Lowers values for one kernel. It computes `roots`, and loads other materialized values."""

    def __init__(
        self, facts: Facts, memory: Memory, roots: Iterable[Value], unstorable: Set[Value]
    ) -> None:
        self.unstorable = unstorable  # values inside templates, which cannot be materialized
        self.terms = TermBuilder(facts)
        self.memory = memory
        self.given: dict[Value, Callable[[Shape], Term]] = {}  # what a template computes
        self.inlined: dict[Value, dict[tuple[Shape, When, int], Term]] = {}
        self.reduced: list[Axis] = []  # the reduction axes of the nodes being lowered
        self._roots = set(roots)
        self._nest = 0

    def forget(self) -> None:
        """Drops the lowered terms, so that the same values can be lowered over other axes."""
        self.inlined.clear()

    def next_nest(self) -> None:
        """Starts a new nest. Earlier terms are not reused: they may assume a non-empty nest."""
        self._nest += 1

    def at(self, value: Value, index: Sequence[Size], when: When = ()) -> Term:
        facts, memory = self.terms.facts, self.memory
        if 0 in value.shape:
            return self.terms.literal(0, value.dtype)
        index = tuple(map(facts.simplify, index))
        if (
            when
            and all(
                facts.proves(le(0, i)) and facts.proves(lt(i, n))
                for i, n in zip(index, value.shape, strict=True)
            )
            and not loaded_positions(index)  # those are out of bounds if their axis is empty
        ):
            when = ()
        if value in self.given:
            return self.given[value](index)
        if memory.is_stored(value) and value not in self._roots:
            return self.load(value, index, memory.strides(value), when)
        places, place = self.inlined.setdefault(value, {}), (index, when, self._nest)
        if place not in places:
            op = value.op
            assert isinstance(op, Fusible), op
            computes = value.operands and (not op.is_view or isinstance(op, Concat))
            if len(places) >= _MOST_PLACES and computes and value not in self.unstorable:
                raise MustStoreError(value)
            around = len(self.reduced)
            places[place] = op.lower(self.site(value, index, when), index)
            del self.reduced[around:]
        return places[place]

    def load(self, value: Value, index: Shape, strides: Shape, when: When) -> Term:
        every = tuple(dict.fromkeys(when + self.guards(value, index)))
        return self.terms.load(self.memory.buffer(value), flatten(index, strides), every)

    def guards(self, value: Value, index: Shape) -> When:
        """The bounds conditions of a load or check hoisted out of a reduction that may be empty.

        Along `x[5:6]`, whose length is 0 or 1, the position is just 5. But `x` may be shorter.
        """
        facts, used = self.terms.facts, axes_of(index)
        if all(axis in used or facts.proves(le(1, axis.extent)) for axis in self.reduced):
            return ()
        places = zip(index, value.shape, strict=True)
        return self.terms.unproved(room for i, n in places for room in (i, n - 1 - i))

    def site(self, value: Value, index: Shape = (), when: When = ()) -> NodeSite:
        return NodeSite(self, value, index, when, set(axes_of([*index, *when])))


@dataclass
class NodeSite:
    """`primitives.base.Site` for the node that defines `value`."""

    elements: Elements
    value: Value
    index: Shape
    when: When
    taken: set[Axis]

    @property
    def terms(self) -> TermBuilder:
        return self.elements.terms

    @property
    def operands(self) -> Sequence[TensorType]:
        return [operand.type for operand in self.value.operands]

    @property
    def result(self) -> TensorType:
        return self.value.type

    def read(self, operand: int, index: Sequence[Size], when: Sequence[Size] = ()) -> Term:
        every = tuple(dict.fromkeys(self.when + self.terms.unproved(when))) if when else self.when
        return self.elements.at(self.value.operands[operand], index, every)

    def storage(self) -> Term:
        strides = dense_strides(self.value.shape)
        return self.elements.load(self.value, self.index, strides, self.when)

    def next_nest(self) -> None:
        self.elements.next_nest()

    def nest(self, shape: Shape, body: Body, outer: Sequence[Axis]) -> Nest:
        def afresh(index: Shape, axes: tuple[Axis, ...]) -> Sequence[Store]:
            self.elements.forget()
            return body(index, axes)

        return nest_over(self.terms, shape, afresh, outer)

    def new_axis(self, extent: Size) -> Axis:
        axis = self.terms.axis(extent, self.taken)
        self.taken.add(axis)
        self.elements.reduced.append(axis)
        return axis

    def checked(self, value: Term, ok: Term, operand: int, reason: str, limit: Size = 0) -> Term:
        assert self.value.producer
        sources = self.elements.memory.sources(self.value.operands[operand])
        failure = Failure(self.value.producer.origin, reason, sources)
        # The check is hoisted out of the reductions that its operands do not vary along.
        left = axes_of(self.index) - value.axes - ok.axes
        steps = self.terms.unproved(a.extent - 1 for a in self.elements.reduced if a in left)
        when = self.when + self.elements.guards(self.value, self.index) + steps
        return self.terms.checked(value, ok, failure, limit, when)
