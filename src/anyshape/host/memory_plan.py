"""Memory planning: orders an arena's buffers by liveness, with offsets valid at every size.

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
    """A buffer that is live from step `first` to step `last`, inclusive."""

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
    """Offsets at estimated sizes: largest first, each in the lowest gap free while it is live."""
    sizes = {size: max(estimate(size), 1) for size in {request.size for request in requests}}
    interfering: dict[Request, list[Request]] = {request: [] for request in requests}
    live: list[Request] = []
    for request in sorted(requests, key=lambda request: request.first):
        live = [other for other in live if other.last >= request.first]
        for other in live:
            interfering[other].append(request)
        interfering[request] += live
        live.append(request)
    offsets: dict[Request, int] = {}
    for request in sorted(requests, key=lambda request: -sizes[request.size]):
        offset = 0
        for start, size in sorted(
            (offsets[x], sizes[x.size]) for x in interfering[request] if x in offsets
        ):
            if offset + sizes[request.size] <= start:
                break
            offset = max(offset, start + size)
        offsets[request] = offset
    return offsets
