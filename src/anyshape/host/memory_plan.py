"""Orders the buffers of an arena once, so that their offsets are valid at every size.

Per call, a place starts at the highest end among the earlier places whose lifetimes overlap its
own. That takes no proof about sizes; a trial layout at estimated sizes only chooses the order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anyshape.dims import Size, estimate
from anyshape.host.program import Place


@dataclass(eq=False)
class Request:
    """A buffer that is needed from step `first` to step `last`, inclusive."""

    cell: int
    size: Size  # in bytes
    first: int
    last: int


def plan_places(requests: Sequence[Request]) -> list[Place]:
    # Buffers of one size at one offset share a place: 12 layers cost no more than one.
    shared: dict[tuple[int, Size], list[Request]] = {}
    for request, offset in sorted(_trial_offsets(requests).items(), key=lambda pair: pair[1]):
        shared.setdefault((offset, request.size), []).append(request)
    ordered = list(shared.values())
    lifetimes = [sum((2 << r.last) - (1 << r.first) for r in group) for group in ordered]
    places: list[Place] = []
    below: list[int] = []  # for each place, as bits: all that end before it starts
    for position, group in enumerate(ordered):
        above, covered = [], 0
        for other in reversed(range(position)):
            if lifetimes[other] & lifetimes[position] and not covered >> other & 1:
                above.append(other)
                covered |= below[other] | 1 << other
        below.append(covered)
        places.append(Place(tuple(request.cell for request in group), group[0].size, tuple(above)))
    return places


def _trial_offsets(requests: Sequence[Request]) -> dict[Request, int]:
    """The largest buffers first, each in the lowest gap that is free for all its life."""
    sizes = {size: max(estimate(size), 1) for size in {request.size for request in requests}}
    rivals: dict[Request, list[Request]] = {request: [] for request in requests}
    alive: list[Request] = []
    for request in sorted(requests, key=lambda request: request.first):
        alive = [other for other in alive if other.last >= request.first]
        for other in alive:
            rivals[other].append(request)
        rivals[request] += alive
        alive.append(request)
    offsets: dict[Request, int] = {}
    for request in sorted(requests, key=lambda request: -sizes[request.size]):
        offset = 0
        for start, size in sorted(
            (offsets[x], sizes[x.size]) for x in rivals[request] if x in offsets
        ):
            if offset + sizes[request.size] <= start:
                break
            offset = max(offset, start + size)
        offsets[request] = offset
    return offsets
