"""The base classes of primitives. Each has a shape rule, a NumPy evaluation and a lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np

from anyshape.dims import Facts, Shape, Size, eq
from anyshape.errors import ModelError
from anyshape.graph import Array, Op, TensorType

if TYPE_CHECKING:
    from anyshape.loops import Axis, Buffer, Kernel, Nest, Store, Term, TermBuilder


class DataError(Exception):
    """The elements of an operand are invalid: an index out of range, or a zero divisor."""


class Site(Protocol):
    """One node, as its lowering sees it."""

    @property
    def terms(self) -> TermBuilder: ...

    @property
    def operands(self) -> Sequence[TensorType]: ...

    @property
    def result(self) -> TensorType: ...

    def read(self, operand: int, index: Sequence[Size], when: Sequence[Size] = ()) -> Term:
        """An element of an operand. `index` need only be valid where all of `when` are >= 0."""

    def storage(self) -> Term:
        """Loads the current element from the result's own dense buffer."""

    def next_nest(self) -> None:
        """Separates the reads for one loop nest of a kernel from those for the next."""

    def nest(
        self,
        shape: Shape,
        body: Callable[[Shape, tuple[Axis, ...]], Sequence[Store]],
        outer: Sequence[Axis],
    ) -> Nest:
        """The kernel's only nest, over `shape`, whose axes make the offsets of `body` linear."""

    def new_axis(self, extent: Size) -> Axis:
        """A loop axis that is not yet in use here."""

    def checked(self, value: Term, ok: Term, operand: int, reason: str, limit: Size = 0) -> Term:
        """`value` where `ok` and 1 elsewhere, where it also fails the run and blames `operand`."""


class Primitive(Op):
    """An operation with one result, unless it is a `Control`."""

    # The leading operands whose elements `evaluate` only moves, so they may be symbolic sizes.
    moved_operands: ClassVar[slice] = slice(0)

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        """The result's type. Constraints on the operands are recorded in `facts`."""
        raise NotImplementedError

    def evaluate(self, *operands: Array) -> Array:
        """The result, once every size among the attributes is a number."""
        raise NotImplementedError

    def evaluate_sizes(
        self, facts: Facts, types: Sequence[TensorType], *operands: Array
    ) -> Array | None:
        """The result where some operand holds symbolic sizes, or None if that is not known."""
        moved = operands[self.moved_operands]
        others = operands[len(moved) :]
        if any(array.dtype == object for array in others):
            return None
        return self.evaluate(*(array.astype(object) for array in moved), *others)


class Fusible(Primitive):
    """A primitive whose every element is a function of its index, so it can join any kernel."""

    # A view computes nothing: each element is an element of an operand, or a constant.
    is_view: ClassVar[bool] = False

    def lower(self, site: Site, index: Shape) -> Term:
        raise NotImplementedError


class Standalone(Primitive):
    """A primitive that writes its result in an order of its own."""

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        raise NotImplementedError


def expect(holds: bool, facts: Facts, message: str) -> None:
    if not holds:
        raise ModelError(f"{facts.origin}: {message}")


def require_same_shape(facts: Facts, a: Shape, b: Shape, what: str) -> None:
    expect(len(a) == len(b), facts, f"{what} must have one rank, not {len(a)} and {len(b)}")
    for left, right in zip(a, b, strict=True):
        if left != right:
            facts.require(eq(left, right), f"{what} must have equal sizes")


def require_same_dtype(facts: Facts, operands: Sequence[TensorType]) -> None:
    dtypes = list(dict.fromkeys(operand.dtype for operand in operands))
    if len(dtypes) > 1:
        expect(False, facts, f"operands must have one dtype, not {' and '.join(map(str, dtypes))}")


def is_fraction(number: object) -> bool:
    """Whether `number` is a float that equals no integer. Infinities and NaN count."""
    return isinstance(number, float | np.floating) and not float(number).is_integer()


def is_finite_fraction(number: object) -> bool:
    return isinstance(number, float | np.floating) and 0 < float(number) % 1 < 1


def numbers(sizes: Sequence[Size]) -> tuple[int, ...]:
    """`sizes` typed as integers. They must all be numbers."""
    assert all(isinstance(size, int) for size in sizes), sizes
    return tuple(sizes)  # type: ignore[arg-type]


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in place of entry `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
