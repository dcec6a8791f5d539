"""The builder of terms, with CSE (common subexpression elimination) and index simplification."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import Any, TypeVar

from anyshape.dims import Facts, Shape, Size, le
from anyshape.graph import DType
from anyshape.graph.dtypes import BOOL, INT64
from anyshape.loops.functions import FUNCTIONS
from anyshape.loops.terms import (
    Address,
    Apply,
    Broadcast,
    Buffer,
    Checked,
    Convert,
    Failure,
    Index,
    Indirect,
    Literal,
    Load,
    Padding,
    Reduce,
    Reinterpret,
    Store,
    Term,
    Test,
    When,
    axes_of,
)
from anyshape.loops.views import SCALAR, Axis, View

TermT = TypeVar("TermT", bound=Term)

# Sums and products of indices stay index expressions only while nothing in them can overflow.
_SAFE_FACTOR = 2**31


class TermBuilder:
    """Builds one kernel's terms, each with its view. `broadcast_scalars` later spreads scalars."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._terms: dict[Hashable, Any] = {}
        self._loop_order: dict[Axis, int] = {}
        self._views: dict[frozenset[Axis], View] = {frozenset(): SCALAR}
        self._indirect: dict[tuple[Term, Size | None], Size] = {}

    def axis(self, extent: Size, taken: Set[Axis]) -> Axis:
        candidates = (Axis.over(extent, ordinal) for ordinal in itertools.count())
        axis = next(axis for axis in candidates if axis not in taken)
        self._loop_order.setdefault(axis, len(self._loop_order))
        return axis

    def variable(self, ordinal: int) -> Axis:
        axis = Axis.variable(ordinal)
        self._loop_order.setdefault(axis, len(self._loop_order))
        return axis

    def domain(
        self, shape: Sequence[Size], taken: Iterable[Axis] = ()
    ) -> tuple[tuple[Axis, ...], Shape]:
        """Axes that run through `shape`, and the index they form. A size of 1 needs no axis."""
        axes: list[Axis] = []
        index: list[Size] = []
        for size in shape:
            if size != 1:
                axes.append(self.axis(size, {*taken, *axes}))
            index.append(0 if size == 1 else axes[-1].size)
        return tuple(axes), tuple(index)

    def unproved(self, when: Iterable[Size]) -> When:
        return tuple(dict.fromkeys(size for size in when if not self.facts.proves(le(0, size))))

    def _view(self, axes: frozenset[Axis]) -> View:
        if axes not in self._views:
            self._views[axes] = View.dense(sorted(axes, key=self._loop_order.__getitem__))
        return self._views[axes]

    def _term(
        self,
        kind: type[TermT],
        dtype: DType,
        axes: frozenset[Axis],
        operands: Sequence[Term],
        *fields: Hashable,
    ) -> TermT:
        key: Any = (kind, dtype, axes, *operands, *fields)
        if key not in self._terms:
            self._terms[key] = kind(dtype, self._view(axes), tuple(operands), *fields)
        term: TermT = self._terms[key]
        return term

    def _spread(self, term: Term, axes: frozenset[Axis]) -> Term:
        if not term.axes or term.axes == axes:
            return term
        return self._term(Broadcast, term.dtype, axes, [term])

    def _combine(
        self,
        kind: type[TermT],
        dtype: DType,
        operands: Sequence[Term],
        *fields: Hashable,
        axes: Iterable[Axis] = (),
    ) -> TermT:
        union = frozenset(axes).union(*(operand.axes for operand in operands))
        return self._term(kind, dtype, union, [self._spread(x, union) for x in operands], *fields)

    def literal(self, value: int | float, dtype: DType) -> Term:
        if dtype == INT64:
            return self.index(int(value))
        key = (Literal, dtype, repr(value))  # by text, to tell -0.0 from 0.0 and find NaN again
        term: Term = self._terms.setdefault(key, Literal(dtype, SCALAR, (), value))
        return term

    def index(self, size: Size) -> Term:
        return self._term(Index, INT64, axes_of([size]), [], size)

    def indirect(self, position: Term, size: Size | None) -> Size:
        """`position` as an index expression. It is in `[0, size)`, unless that is 0 or None."""
        if (position, size) not in self._indirect:
            self._indirect[position, size] = Indirect.of(position, len(self._indirect), size).size
        return self._indirect[position, size]

    def load(self, buffer: Buffer, offset: Size, when: When = ()) -> Term:
        return self.reload(buffer, offset, when, ())

    def reload(self, buffer: Buffer, offset: Size, when: When, axes: Iterable[Axis]) -> Term:
        """A load from a buffer that the nest over `axes` also writes, so it is never hoisted."""
        return self._term(
            Load, buffer.dtype, axes_of([offset, *when]).union(axes), [], buffer, offset, when
        )

    def address(self, buffer: Buffer, offset: Size, when: When, length: int) -> Term:
        return self._term(
            Address, INT64, axes_of([offset, *when]), [], buffer, offset, when, length
        )

    def padding(self, fill: Literal, length: int) -> Term:
        return self._term(Padding, INT64, frozenset(), [], fill.dtype, length, fill.value)

    def store(
        self, buffer: Buffer, offset: Size, value: Term, axes: Iterable[Axis], when: When = ()
    ) -> Store:
        assert value.dtype == buffer.dtype, (value.dtype, buffer.dtype)
        every = axes_of([offset, *when]).union(axes)
        return self._combine(Store, buffer.dtype, [value], buffer, offset, when, axes=every)

    def apply(self, name: str, *operands: Term) -> Term:
        function = FUNCTIONS[name]
        sizes = [x.size for x in operands if isinstance(x, Index)]
        if len(sizes) == len(operands) and name in ("add", "sub", "mul", "neg"):
            assert function.on_sizes
            size = function.on_sizes(*sizes)
            if not isinstance(size, int) and all(abs(f) < _SAFE_FACTOR for _, f in size.terms):
                return self.index(size)
        return self._combine(
            Apply, BOOL if function.compares else operands[-1].dtype, operands, name
        )

    def choose(self, when: Sequence[Size], then: Term, otherwise: Term) -> Term:
        if not when or then is otherwise:
            return then
        is_zero = isinstance(otherwise, Literal) and repr(otherwise.value) in ("0", "0.0")
        if is_zero and type(then) is Load and set(when) <= set(then.when):
            return then
        test = self._term(Test, BOOL, axes_of(when), [], tuple(when))
        return self._combine(Apply, then.dtype, [test, then, otherwise], "select")

    def convert(self, term: Term, dtype: DType) -> Term:
        return term if term.dtype == dtype else self._combine(Convert, dtype, [term])

    def reinterpret(self, term: Term, dtype: DType) -> Term:
        return self._combine(Reinterpret, dtype, [term])

    def reduce(self, kind: str, axis: Axis, body: Term) -> Term:
        if axis not in body.axes:
            body = self._term(Broadcast, body.dtype, body.axes | {axis}, [body])
        return self._term(Reduce, body.dtype, body.axes - {axis}, [body], kind, axis)

    def checked(self, value: Term, ok: Term, failure: Failure, limit: Size, when: When) -> Term:
        return self._combine(
            Checked, value.dtype, [value, ok], failure, limit, when, axes=axes_of(when)
        )
