"""Loop axes, and the views that say how a value in a kernel spreads over them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from anyshape.dims import Facts, Shape, Size, Symbol, dense_strides


class Axis(Symbol):
    """A loop counter in `[0, extent)`.

    Axes are named by extent and ordinal, so two passes over one row use the same axis, and what
    both compute is one term.
    """

    __slots__ = ("extent", "ordinal")
    extent: Size
    ordinal: int

    @classmethod
    def over(cls, extent: Size, ordinal: int) -> Axis:
        axis = cls()._define(f"i{ordinal}", 0, extent - 1, born=0)
        axis.extent, axis.ordinal = extent, ordinal
        return axis._intern(extent, ordinal)

    @classmethod
    def variable(cls, ordinal: int) -> Axis:
        """An integer variable that a statement sets. Nothing is known of its range."""
        axis = cls()._define(f"v{ordinal}", None, None, born=0)
        axis.extent, axis.ordinal = 1, ordinal
        return axis._intern("variable", ordinal)

    def __repr__(self) -> str:
        return f"{self.name}<{self.extent}>"


@dataclass(frozen=True)
class View:
    """The axes that a value varies along, in loop order, with a repeat and a stride on each.

    The strides are those of the value laid out in memory. A scalar has no axes.
    """

    axes: tuple[Axis, ...] = ()
    repeats: Shape = ()
    strides: Shape = ()

    @classmethod
    def dense(cls, axes: Iterable[Axis]) -> View:
        ordered = tuple(axes)
        repeats = tuple(axis.extent for axis in ordered)
        return cls(ordered, repeats, dense_strides(repeats))

    @cached_property
    def axis_set(self) -> frozenset[Axis]:
        return frozenset(self.axes)

    def provably_equals(self, other: View, facts: Facts) -> bool:
        """Whether the two views are provably equal. Unknown counts as different."""
        sizes = zip(self.repeats + self.strides, other.repeats + other.strides, strict=True)
        return self is other or (self.axes == other.axes and all(facts.same(*s) for s in sizes))


SCALAR = View()
