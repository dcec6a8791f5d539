"""The steps of a host program. They name the cells of the frame by number."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

from anyshape.dims import Atom, Size
from anyshape.dims.prover import Interval
from anyshape.graph import TensorType
from anyshape.loops import Kernel
from anyshape.loops.listing import Listing
from anyshape.runtime.abi import Status
from anyshape.runtime.image import Layout


@dataclass(frozen=True)
class Compute:
    """`cell = function(*arguments)`, or the one argument if there is no function."""

    cell: int
    function: str | None
    arguments: tuple[Size, ...]
    atoms: dict[Atom, int]
    overflow: int = Status.OVERFLOW  # the status to stop with


@dataclass(frozen=True)
class Check:
    """Stops with `status` if `cell` is 0."""

    cell: int
    status: int


@dataclass(frozen=True)
class Move:
    target: int
    source: int


@dataclass(frozen=True)
class Read:
    """Loads the int64, or else the boolean, at the address in `source`."""

    target: int
    source: int
    is_bool: bool = False


@dataclass(frozen=True)
class ReadTable:
    """Copies `count` int64 from the host address in `source` to the cells from `target` on."""

    target: int
    source: int
    count: int


@dataclass(frozen=True)
class Reserve:
    """Makes `slot` hold at least the bytes in `size`."""

    slot: int
    size: int


@dataclass(frozen=True)
class Append:
    """Copies `size` bytes from `source` to `slot`, after its first `start` if that is given."""

    slot: int
    source: int
    size: int
    start: int | None = None


@dataclass(frozen=True)
class Swap:
    first: int
    second: int


@dataclass(frozen=True)
class Place:
    """Room in an arena for buffers of one size. It starts where the highest of `above` ends."""

    cells: tuple[int, ...]
    size: Size
    above: tuple[int, ...]  # earlier places, by position


@dataclass(frozen=True)
class Plan:
    """Lays out an arena, reserves `slot` for it, and sets the address of each buffer in it."""

    slot: int
    places: list[Place]
    size_cells: dict[Size, int]


@dataclass(frozen=True)
class Result:
    """A tensor that a launch writes, and why it is in memory and not inlined."""

    cell: int
    type: TensorType
    reason: str


@dataclass(frozen=True)
class Launch:
    """`arguments` are the cells of the listing's buffers and sizes, then its failures' statuses."""

    kernel: int
    arguments: tuple[int, ...]
    origins: tuple[str, ...]
    results: tuple[Result, ...] = ()


class Record(IntEnum):
    """The cells that a timed launch keeps. All but the latest start are running totals."""

    START = 0
    NANOSECONDS = 1
    COUNT = 2
    OPERATIONS = 3
    BYTES = 4


@dataclass(frozen=True)
class Timed:
    launch: Launch
    record: int
    operations: int
    bytes: int


@dataclass(frozen=True)
class CallPython:
    number: int


@dataclass(frozen=True)
class Progress:
    """Lets the runtime drop the pages of the weights that init has packed so far."""


@dataclass(frozen=True)
class Branch:
    test: int
    then: list[Step]
    otherwise: list[Step]


@dataclass(frozen=True)
class Repeat:
    """Runs `body` while `counter < limit` and `go_on` is not 0. `counter` ends as the count."""

    counter: int
    limit: int
    go_on: int
    body: list[Step]


Step: TypeAlias = (
    Compute
    | Check
    | Move
    | Read
    | ReadTable
    | Reserve
    | Append
    | Swap
    | Plan
    | Launch
    | Timed
    | CallPython
    | Progress
    | Branch
    | Repeat
)


@dataclass
class Program:
    layout: Layout
    init: list[Step] = field(default_factory=list)
    main: list[Step] = field(default_factory=list)
    kernels: list[tuple[Kernel, Listing]] = field(default_factory=list)  # each distinct one once
    # For a device: by kernel, what each of its sizes stays within in all of its launches.
    ranges: dict[int, list[Interval]] = field(default_factory=dict)

    @property
    def launches(self) -> int:
        return sum(isinstance(step, Launch | Timed) for step in all_steps(self.main))


def all_steps(steps: list[Step]) -> list[Step]:
    """`steps`, and those nested in them."""
    found: list[Step] = []
    for step in steps:
        found.append(step)
        if isinstance(step, Branch):
            found += all_steps(step.then + step.otherwise)
        elif isinstance(step, Repeat):
            found += all_steps(step.body)
    return found
