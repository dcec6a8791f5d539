"""The statement form of the kernel IR, for operators that choose their own order of work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anyshape.dims import Size
from anyshape.loops.kernels import Kernel, Nest
from anyshape.loops.terms import Buffer, When
from anyshape.loops.views import Axis


@dataclass(frozen=True)
class Bind:
    """Sets `variable` to the first element of the int64 buffer `source`."""

    variable: Axis
    source: Buffer


@dataclass(frozen=True)
class Prefetch:
    """A hint that `count` elements from `offset` on will be needed soon."""

    buffer: Buffer
    offset: Size
    count: Size


@dataclass(frozen=True)
class For:
    variable: Axis
    start: Size
    stop: Size
    step: Size
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class OnlyIf:
    when: When
    body: tuple[Statement, ...]


Statement: TypeAlias = Nest | Bind | Prefetch | For | OnlyIf


@dataclass(frozen=True)
class Phase:
    """Runs `body` for each value of `task`, in parallel. `work` is in vector instructions."""

    task: Axis
    work: Size
    locals: tuple[tuple[Buffer, Size], ...]  # with their numbers of elements
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class TaskKernel(Kernel):
    """A sequence of parallel phases. Each phase sees all the stores of the earlier ones."""

    phases: tuple[Phase, ...]

    @property
    def all_nests(self) -> list[Nest]:
        return [nest for phase in self.phases for nest in _nests(phase.body)]

    @property
    def private(self) -> tuple[Buffer, ...]:
        return tuple(buffer for phase in self.phases for buffer, _ in phase.locals)


def _nests(body: Sequence[Statement]) -> Iterator[Nest]:
    for statement in body:
        if isinstance(statement, Nest):
            yield statement
        elif isinstance(statement, For | OnlyIf):
            yield from _nests(statement.body)
