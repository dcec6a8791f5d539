"""The CPU's templates for algorithms that take one row at a time.

Their hooks are nests that bring a row into private buffers, so the row's producers fuse into them.
Each template writes the dense `result` itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from anyshape.dims import Size
from anyshape.loops.kernels import Kernel, Nest
from anyshape.loops.terms import Buffer
from anyshape.loops.views import Axis

V = TypeVar("V")

RADICES = (4, 2, 3, 5, 7)  # of the Fourier template's passes, in their order
LOW, SPAN, FEATURE, CHILD = range(4)  # the columns of a forest's nodes


class RowKernel(Kernel):
    @property
    def private(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))


@dataclass(frozen=True)
class CompactKernel(RowKernel):
    """`fill` writes `length` booleans; the positions of the first `count` true ones are kept."""

    length: Size
    count: Size
    fill: Nest
    result: Buffer


@dataclass(frozen=True)
class ScanKernel(RowKernel):
    """Running totals along `step`, for each of `rows` and of the columns, if there are any.

    The last of `rows` counts blocks of `pitch` columns. `fill` writes at `step*pitch + column`, and
    the template shifts its buffer so that this lands in the tile at hand.
    """

    kind: str
    rows: tuple[Axis, ...]
    step: Axis
    column: Axis | None
    pitch: Size
    fill: Nest
    result: Buffer


@dataclass(frozen=True)
class FourierKernel(RowKernel):
    """The first `count` frequencies of each of `rows`, whose `length` is a product of `RADICES`.

    `fill` writes a row and `roots` the powers of `exp(-2 pi i / length)`, each by one store for
    the real parts and one for the imaginary parts.
    """

    rows: tuple[Axis, ...]
    length: Size
    count: Size
    is_inverse: bool
    fill: Nest
    roots: Nest
    result: Buffer


@dataclass(frozen=True)
class QuantizeKernel(RowKernel):
    """Rotates each of `rows`, which `fill` writes, and rounds it if `result` holds integers."""

    rows: tuple[Axis, ...]
    length: int
    pitch: int  # of the result's rows
    rotation: int
    fill: Nest
    result: Buffer


@dataclass(frozen=True)
class SuppressionKernel(RowKernel):
    """For each of `rows`, picks at most `count` boxes in the order of the keys that `fill` writes.

    `describe` writes the four edges of one `box`, and then the overlap that is allowed.
    """

    rows: tuple[Axis, ...]
    box: Axis
    count: Size
    fill: Nest
    describe: Nest
    result: Buffer


@dataclass(frozen=True)
class ForestKernel(RowKernel):
    """Takes each `row`, whose keys `fill` writes, down all trees: see the primitive `Forest`."""

    kind: str
    trees: int
    depth: int
    targets: int
    width: int  # of a vote
    features: int
    row: Axis
    fill: Nest
    nodes: Buffer
    votes: Buffer
    firsts: Buffer
    result: Buffer


def overlap(apply: Callable[..., V], first: Sequence[V], second: Sequence[V], zero: V) -> V:
    """Intersection over union. A box is its low edges on both axes, then its high ones."""

    def area(box: Sequence[V]) -> V:
        return apply("mul", apply("sub", box[2], box[0]), apply("sub", box[3], box[1]))

    def shared(axis: int) -> V:
        high = apply("min", first[axis + 2], second[axis + 2])
        return apply("max", apply("sub", high, apply("max", first[axis], second[axis])), zero)

    both = apply("mul", shared(0), shared(1))
    return apply("div", both, apply("sub", apply("add", area(first), area(second)), both))
