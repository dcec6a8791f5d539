"""Orders the buffers of an arena once, so that their offsets are valid at every size.

Per call, a place starts at the highest end among the earlier places whose lifetimes overlap its
own. That takes no proof about sizes; estimates only choose the order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anyshape.dims import Size, estimate
from anyshape.host.program import Place


@dataclass
class Request:
    """A buffer that is needed from step `first` to step `last`, inclusive."""

    cell: int
    size: Size  # in bytes
    first: int
    last: int


def plan_places(requests: Sequence[Request]) -> list[Place]:
    # Buffers of one size that follow each other share a place: 12 layers cost no more than one.
    shared: dict[Size, list[list[Request]]] = {}
    for request in sorted(requests, key=lambda request: request.first):
        groups = shared.setdefault(request.size, [])
        free = [group for group in groups if group[-1].last < request.first]
        if free:  # the one that was used last is the likeliest to be in the cache
            max(free, key=lambda group: group[-1].last).append(request)
        else:
            groups.append([request])
    ordered = sorted(
        (group for groups in shared.values() for group in groups),
        key=lambda group: -estimate(group[0].size),
    )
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
