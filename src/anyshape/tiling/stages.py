"""The plan checker: one parallel stage of a tiling plan, as numbers, and its invariants."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from anyshape.tiling.shares import Shares
from anyshape.tiling.targets import Target


class Stage(NamedTuple):
    """A parallel stage. `shares` splits its `units`, which the problem fixes, not the plan.

    A task takes at most `task_units` of them, and never crosses a multiple of `boundary`, if that
    is given. `buffers` are the bytes that a task holds at once.
    """

    name: str
    units: Any
    shares: Shares
    task_units: Any
    buffers: Mapping[str, Any]
    boundary: Any = None

    def runs(self) -> list[tuple[Any, Any]]:
        """The first unit and the end of each launched core."""
        cores: Any = self.shares.cores
        edges = [self.shares.start(core) for core in range(cores + 1)]
        return list(itertools.pairwise(edges))

    def tasks(self, first: int, end: int) -> Counter[int]:
        """How many tasks of each length a core has."""
        lengths: Counter[int] = Counter()
        while first < end:
            stop = min(end, (first // self.boundary + 1) * self.boundary) if self.boundary else end
            full, rest = divmod(stop - first, self.task_units)
            lengths += {self.task_units: full, rest: rest > 0}
            first = stop
        return lengths

    def violations(self, target: Target) -> list[str]:
        runs = self.runs()
        loads = [end - first for first, end in runs]
        cores: Any = target.cores
        allocated: Any = target.allocated(*self.buffers.values())
        claims = {
            f"its buffers take {allocated} of {target.budget} bytes": not runs
            or allocated <= target.budget,
            f"it launches {len(runs)} of {cores} cores": len(runs) <= cores,
            f"its cores take {sum(loads)} of {self.units} units": sum(loads) == self.units
            and (not runs or runs[0][0] == 0),
            "a launched core has no task": min(loads, default=1) > 0,
            "a task is empty": not runs or self.task_units > 0,
            "shares differ by more than one unit": max(loads, default=0) - min(loads, default=0)
            <= 1,
        }
        return [f"{self.name}: {fault}" for fault, holds in claims.items() if not holds]
