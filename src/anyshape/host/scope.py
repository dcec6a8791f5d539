"""A straight run of host steps, with the sizes that it has computed and the memory it plans."""

from __future__ import annotations

from dataclasses import dataclass, field

from anyshape import dims
from anyshape.dims import Call, Size, Symbol
from anyshape.host.memory_plan import Request, plan_places
from anyshape.host.program import Check, Compute, Plan, Step
from anyshape.runtime.abi import Status
from anyshape.runtime.image import FailureReport, Layout


@dataclass
class _Stage:
    """The buffers whose sizes become known together. They share an arena."""

    position: int  # in the steps
    requests: list[Request] = field(default_factory=list)


class Scope:
    """Each size is computed once, when first asked for; a region reuses its parent's."""

    def __init__(self, layout: Layout, parent: Scope | None = None) -> None:
        self.layout = layout
        self.steps: list[Step] = []
        self.origin = ""  # the node that an overflow is blamed on
        self._overflows: dict[str, int] = {"": Status.OVERFLOW}
        self._cells: dict[Size, int] = dict(parent._cells) if parent else {}
        self._stage_of: dict[Symbol, int] = {}
        self._stages: list[_Stage] = []
        self._requests: dict[int, Request] = {}
        # Regions of one depth never run at once, and leave nothing in their arenas: they share.
        self._depth: int = parent._depth + 1 if parent else 0
        self._arenas: dict[int, list[int]] = parent._arenas if parent else {}

    def new_cells(self, count: int = 1) -> int:
        self.layout.cells += count
        return self.layout.cells - count

    def new_slot(self) -> int:
        return self.new_cells(2)

    def bind(self, symbol: Symbol, cell: int) -> None:
        self._cells[symbol.size] = cell
        self._stage_of[symbol] = len(self._stages)

    def knows(self, symbol: Symbol) -> bool:
        return symbol.size in self._cells

    def cell(self, size: Size) -> int:
        if size not in self._cells:
            atom = dims.as_atom(size)
            assert not isinstance(atom, Symbol), f"{atom} is not bound"
            function, arguments = (
                (atom.function, atom.args) if isinstance(atom, Call) else (None, (size,))
            )
            atoms = {
                a: self.cell(a.size) for argument in arguments for a in dims.atoms_of(argument)
            }
            self._cells[size] = self.new_cells()
            if self.origin not in self._overflows:
                report = FailureReport(self.origin, "a size does not fit in 64 bits")
                self._overflows[self.origin] = self.status_for(report)
            overflow = self._overflows[self.origin]
            self.steps.append(Compute(self._cells[size], function, arguments, atoms, overflow))
        return self._cells[size]

    def status_for(self, report: FailureReport) -> int:
        self.layout.failures.append(report)
        return Status.FIRST_FAILURE + len(self.layout.failures) - 1

    def check(self, truth: Size, report: FailureReport) -> None:
        self.origin = report.origin
        self.steps.append(Check(self.cell(truth), self.status_for(report)))

    def open_stage(self, sizes: list[Size]) -> None:
        """Starts an arena, once new symbols are bound and checked, for buffers of these sizes."""
        for size in sizes:
            self.cell(size)
        self._stages.append(_Stage(len(self.steps)))

    def temporary(self, size: Size) -> int:
        """The cell for the address of a buffer of `size` bytes, which the next step writes."""
        stage = max((self._stage_of.get(symbol, 0) for symbol in dims.symbols_of(size)), default=0)
        now = len(self.steps)
        request = Request(self.new_cells(), size, now, now)
        self._stages[stage].requests.append(request)
        self._requests[request.cell] = request
        return request.cell

    def is_temporary(self, cell: int) -> bool:
        return cell in self._requests

    def keep_alive(self, cell: int) -> None:
        """Notes that the next step uses the buffer whose address is in `cell`."""
        if cell in self._requests:
            self._requests[cell].last = len(self.steps)

    def finish(self) -> list[Step]:
        """Puts in the plans. A stage takes over the arena of one whose buffers are all dead."""
        arenas = self._arenas.setdefault(self._depth, [])
        busy_until = dict.fromkeys(arenas, -1)
        plans: list[tuple[int, Plan]] = []
        for stage in self._stages:
            if stage.requests:
                free = (slot for slot, end in busy_until.items() if end < stage.position)
                slot = next(free, None) or self.new_slot()
                busy_until[slot] = max(request.last for request in stage.requests)
                places = plan_places(stage.requests)
                symbolic = [place.size for place in places if not isinstance(place.size, int)]
                cells: dict[Size, int] = {size: self._cells[size] for size in symbolic}
                plans.append((stage.position, Plan(slot, places, cells)))
        self.layout.arenas += list(busy_until)[len(arenas) :]
        arenas[:] = busy_until
        for position, plan in reversed(plans):
            self.steps.insert(position, plan)
        return self.steps
