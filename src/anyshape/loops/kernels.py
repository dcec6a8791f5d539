"""The kinds of kernel: plain loop nests, and templates whose hooks are loop nests."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from anyshape.dims import Size, ceildiv, if_nonnegative, minimum, product
from anyshape.graph import DType
from anyshape.loops.dots import Dot
from anyshape.loops.terms import Buffer, Store
from anyshape.loops.views import Axis
from anyshape.loops.weight_formats import WeightFormat

# Queries, keys and values below this size give scores that no mask could be mistaken for.
MODERATE = 2.0**36
SORTED_RUN = 1024
MOST_NESTS = 8  # of one launch: each loads all the arguments of its kernel


@dataclass(frozen=True)
class Nest:
    """Runs `stores` at every point of `axes`. Only `ordered` axes must run one step at a time."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    ordered: frozenset[Axis] = field(default_factory=frozenset)


@dataclass(frozen=True)
class Rows:
    """A matrix in memory with contiguous rows, or else columns. `offset` may vary by batch."""

    buffer: Buffer
    offset: Size
    stride: Size
    is_transposed: bool = False


@dataclass(frozen=True)
class Lines:
    """How a right operand that is not packed lies in memory: as contiguous rows, or columns.

    A convolution's filters store all `taps` of a channel together, while the left operand has a
    group of `channels` for each tap. A task reorders whichever it copies.
    """

    are_columns: bool
    taps: int = 1
    channels: int = 1

    def __str__(self) -> str:
        return f"columns_{self.taps}x{self.channels}" if self.are_columns else "rows"

    @property
    def positions(self) -> list[int]:
        """For each stored term of one group of channels, the term of the product that it is."""
        return [t * self.channels + c for c in range(self.channels) for t in range(self.taps)]

    def unit(self, lanes: int) -> int:
        """The inner axis is only cut at multiples of this."""
        return lanes if self.taps == 1 else self.taps * self.channels


@dataclass(frozen=True)
class Runs:
    """Each row of a left operand is runs of `length` contiguous elements, such as a window's taps.

    A hook writes their addresses at `run*PITCH + row`, so no element is copied.
    """

    length: int
    PITCH: ClassVar[Axis] = Axis.variable(0)


class Kernel:
    """Kernels are frozen dataclasses. Their `private` buffers belong to the running task."""

    @property
    def all_nests(self) -> list[Nest]:
        parts = [x for f in vars(self).values() for x in (f if isinstance(f, tuple) else [f])]
        return [part for part in parts if isinstance(part, Nest)]

    @property
    def stores(self) -> list[Store]:
        return [store for nest in self.all_nests for store in nest.stores]

    @property
    def private(self) -> tuple[Buffer, ...]:
        return ()

    @property
    def workspaces(self) -> dict[Buffer, Size]:
        """The bytes of each buffer that all tasks share, and that lives only while they run."""
        return {}


@dataclass(frozen=True)
class LoopKernel(Kernel):
    """Each nest sees all that the ones before it stored."""

    nests: tuple[Nest, ...]

    @property
    def launches(self) -> list[LoopKernel]:
        return [self] if len(self.nests) <= MOST_NESTS else [LoopKernel((n,)) for n in self.nests]


@dataclass(frozen=True)
class SortKernel(Kernel):
    """For each of `rows`, `fill` writes `length` keys; the first `count` positions are kept.

    With `runs`, a long row is sorted in runs of `SORTED_RUN` keys, which are then merged.
    """

    rows: tuple[Axis, ...]
    length: Size
    count: Size
    fill: Nest
    keys: Buffer
    result: Buffer
    runs: tuple[Buffer, ...] = ()  # two, which the passes read and write in turn

    @property
    def private(self) -> tuple[Buffer, ...]:
        return (self.keys,)

    @property
    def run_pitch(self) -> Size:
        """The positions that a row has in `runs`. No run keeps more than `count`."""
        return minimum(self.length, ceildiv(self.length, SORTED_RUN) * self.count)

    @property
    def workspaces(self) -> dict[Buffer, Size]:
        positions = product(row.extent for row in self.rows) * self.run_pitch
        merged = if_nonnegative(SORTED_RUN - self.length, 0, positions)
        return {run: merged * run.dtype.itemsize for run in self.runs}


@dataclass(frozen=True)
class MatmulKernel(Kernel):
    """Computes `epilogue(a @ b)` for each point of `batch`.

    The left operand is read in place, or else `a` is a hook that writes it to `staged` at
    `row*inner + k`, or the addresses of its `runs`. `b` is stored in `format`, with one row for
    each panel of `width` columns, or else as `lines` says. `epilogue` reads the sums from `tile`
    at `row*width + column`. The template shifts its private buffers so that these offsets land in
    the block at hand.
    """

    dot: Dot
    format: WeightFormat
    batch: tuple[Axis, ...]
    row: Axis
    column: Axis
    inner: Size
    width: int
    a: Rows | Nest
    b: Rows
    lines: Lines | None
    epilogue: Nest
    staged: Buffer
    tile: Buffer
    runs: Runs | None = None
    turn: Size = 0  # counts the iterations of the loop that launches it
    segment: Nest | None = None  # stores the first and the end of the terms that are summed

    @property
    def private(self) -> tuple[Buffer, ...]:
        return self.staged, self.tile, *([self.segment.stores[0].buffer] if self.segment else ())


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """Computes `epilogue(weigh(q @ k.T) @ v)` for each point of `batch`, a few rows at a time.

    Each hook writes or reads a private buffer, with rows that start at multiples of a pitch:

    | hook     | buffer             | offset                     |
    | -------- | ------------------ | -------------------------- |
    | q        | `queries`          | `row*depth + d`            |
    | k        | `keys`             | `key*depth + d`            |
    | v        | `values`           | `key*value_pitch + column` |
    | weigh    | `scores`, in place | `row*score_pitch + key`    |
    | epilogue | `tile`             | `row*value_pitch + column` |
    | visible  | `ends`             | `row`                      |
    | live     | `ranges`           | 0, 1 and 2                 |

    If there is a `visible` hook, a row's weights are 0 from its end on, as long as all operands
    are `MODERATE`, and `weigh` gives the others without looking that far. If there is a `live`
    hook, it gives a head's first row, the end of its rows and that of its keys; the rest is left.
    """

    dtype: DType
    batch: tuple[Axis, ...]
    row: Axis
    key: Axis
    column: Axis
    depth: Size
    score_pitch: Size
    value_pitch: Size
    q: Nest
    k: Nest
    v: Nest
    weigh: Nest
    epilogue: Nest
    queries: Buffer
    keys: Buffer
    values: Buffer
    scores: Buffer
    tile: Buffer
    visible: Nest | None
    ends: Buffer
    live: Nest | None
    ranges: Buffer
    may_round: bool  # long heads then multiply in int16

    @property
    def private(self) -> tuple[Buffer, ...]:
        operands = self.queries, self.keys, self.values
        return *operands, self.scores, self.tile, self.ends, self.ranges
