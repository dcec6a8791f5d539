"""Places in a loop nest's generated code, and the spans of its loops."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from anyshape.backends.cpu.accesses import Lanes
from anyshape.backends.llvm.ir import I64, Value
from anyshape.backends.llvm.sizes import Sizes
from anyshape.dims import Size, terms_of
from anyshape.loops import Axis, When
from anyshape.loops import terms as ir
from anyshape.loops.access import is_plain, with_axes

_ORIGIN = -1  # an ordinal that no axis of a nest has


@dataclass(frozen=True)
class Span:
    """The part of an axis to run. Its length is a multiple of `granule`, and at most `most`."""

    start: Value
    stop: Value
    granule: int = 1
    most: int | None = None
    is_exact: bool = False  # the length is `most`

    @classmethod
    def over(cls, axis: Axis, sizes: Sizes) -> Span:
        granule, most = known_of(axis.extent)
        return cls(sizes.fn.constant(0, I64), sizes(axis.extent), granule, most, most is not None)


def known_of(extent: Size) -> tuple[int, int | None]:
    """Returns a number that divides `extent`, and one that it does not exceed."""
    granule = math.gcd(*(factor for _, factor in terms_of(extent)))
    return granule or 1, extent if isinstance(extent, int) else None


@dataclass
class Point:
    """A place in the generated code, with all that has a value there."""

    sizes: Sizes
    terms: dict[ir.Term, Value]
    lanes: Lanes | None = None
    rows: dict[ir.Term, Value] = field(default_factory=dict)  # what the passes here have saved
    tiles: Mapping[ir.Term, Value] = field(default_factory=dict)  # where transposed accesses go
    unrolled: Mapping[Axis, Size] = field(default_factory=dict)  # such axes, as expressions
    origin: Axis | None = None  # counts the first of the points that are jammed together

    def inside(self, axis: Axis, position: Value, lanes: Lanes | None) -> Point:
        """Returns the point in a loop over `axis`, which may shadow an outer loop over it."""
        atoms = self.sizes.values
        if axis in atoms:
            atoms = {
                atom: value for atom, value in atoms.items() if axis not in ir.axes_of([atom.size])
            }
        terms = {term: value for term, value in self.terms.items() if axis not in term.axes}
        unrolled = {other: size for other, size in self.unrolled.items() if other is not axis}
        sizes = Sizes(self.sizes.fn, {**atoms, axis: position})
        return Point(sizes, terms, lanes, unrolled=unrolled, origin=self.origin)

    def unrolled_at(self, axis: Axis, position: Size, lanes: Lanes | None) -> Point:
        point = self.inside(axis, self.sizes(position), lanes)
        return replace(point, unrolled={**point.unrolled, axis: position})

    def jammed(self, axis: Axis, first: Value, count: int) -> list[Point]:
        """Returns `count` neighbours along `axis`, all of which exist."""
        origin = Axis.over(axis.extent - count + 1, _ORIGIN)
        start = replace(self.inside(origin, first, None), origin=origin)
        return [start.unrolled_at(axis, origin.size + n, None) for n in range(count)]

    def offset(self, size: Size) -> Size:
        """Returns `size` with unrolled axes put in, so that neighbours' accesses compare equal."""
        return with_axes(size, self.unrolled) if self.unrolled and is_plain(size) else size

    def conditions(self, when: When) -> When:
        """Leaves out what holds wherever this point is, as the borders do inside a window."""
        if not self.unrolled:
            return when
        return tuple(size for size in map(self.offset, when) if not self._always_holds(size))

    def _always_holds(self, size: Size) -> bool:
        def is_sum_of_counters(size: Size) -> bool:
            return all(
                factor > 0 and all(isinstance(atom, Axis) and atom.extent != 1 for atom in atoms)
                for atoms, factor in terms_of(size)
            )

        if (origin := self.origin) and is_plain(size):
            from_the_end = with_axes(size, {origin: origin.extent - 1 - origin.size})
            return is_sum_of_counters(size) or is_sum_of_counters(from_the_end)
        return is_sum_of_counters(size)
