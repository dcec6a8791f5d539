"""A kernel's access to its arguments and scratch memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from anyshape.backends.llvm.cells import Cells, aligned, reserve
from anyshape.backends.llvm.ir import I64, PTR, U8, VOID, Function, Module, Value
from anyshape.backends.llvm.sizes import Sizes
from anyshape.dims import Size
from anyshape.loops import Buffer, Failure
from anyshape.loops.listing import Listing
from anyshape.runtime.abi import Header
from anyshape.target import TargetMachine
from anyshape.tiling.matmul import AttentionPlan, MatmulPlan

PlanT = TypeVar("PlanT", MatmulPlan, AttentionPlan)


class KernelFunction:
    """A function whose first parameter is the frame. `table` names the kernel's arguments there."""

    def __init__(self, fn: Function, table: Value, listing: Listing, target: TargetMachine) -> None:
        self.fn, self.listing, self.target = fn, listing, target
        self.frame, self.table = Cells(fn.parameters[0]), Cells(table)
        self.pointers: dict[Buffer, Value] = {
            buffer: self.frame.pointer_in(self.table[n]) for n, buffer in enumerate(listing.buffers)
        }
        first = len(listing.buffers)
        self.sizes = Sizes(
            fn, {atom: self.frame[self.table[first + n]] for n, atom in enumerate(listing.sizes)}
        )
        self.threads = self.sizes.named("threads", self.frame[Header.THREADS])

    def fail(self, failure: Failure, value: Value, limit: Value) -> None:
        """The first failure of a run is the one reported. The kernel goes on, harmlessly."""
        listing = self.listing
        status = self.table[
            len(listing.buffers) + len(listing.sizes) + listing.failures.index(failure)
        ]
        with self.fn.when(self.fn.compare_and_swap(self.frame.address(Header.STATUS), 0, status)):
            self.frame[Header.VALUE], self.frame[Header.LIMIT] = value, limit


class Task(KernelFunction):
    """Runs task `number` of `count`. `previous` is the one that this thread ran before, or -1."""

    def __init__(
        self, module: Module, name: str, listing: Listing, target: TargetMachine, optimised: bool
    ) -> None:
        fn = module.function(name, VOID, [PTR, PTR, I64, I64, I64, PTR], optimised=optimised)
        self._job = Cells(fn.parameters[1])  # the table, and then what `adopt` hands over
        self._handed: list[Value] = []
        super().__init__(fn, self._job.pointer_in(0), listing, target)
        self.number, self.count, self.previous, self._scratch = self.fn.parameters[2:]
        self._reserved: list[Size] = []

    def adopt(self, entry: KernelFunction, plan: PlanT) -> PlanT:
        """Lets `entry` evaluate `plan` once, and returns it in sizes that both functions know."""

        def known_to_both(name: str, size: Size) -> Size:
            if isinstance(size, int):
                return size
            self._handed.append(entry.sizes(size))
            entry.sizes.named(f"planned {name}", self._handed[-1])
            return self.sizes.named(f"planned {name}", self._job[len(self._handed)])

        return type(plan)(*map(known_to_both, plan._fields, plan))

    def scratch(self, size: Size) -> Value:
        """Reserves `size` bytes for each thread, which keep their contents between its tasks."""
        self._reserved.append(size)
        return self.fn.at(self._scratch, _total(self.sizes, self._reserved[:-1]), U8)

    @property
    def workspace(self) -> Value:
        """The memory that `launch` has set aside for all tasks together."""
        return self.frame.pointer_in(Header.SCRATCH)

    def launch(
        self, entry: KernelFunction, tasks: Value, threads: Value, workspace: Size = 0
    ) -> None:
        """Emits, in `entry`, the call that runs all tasks.

        The `workspace` bytes keep their contents for a next launch that has no more threads.
        """
        fn, frame = entry.fn, entry.frame
        stride, shared = (_total(entry.sizes, parts) for parts in (self._reserved, [workspace]))
        with fn.when(tasks > 0):
            if self._reserved:
                # Any worker may take a task of a shared job, however few threads were asked for.
                users = fn.select(fn.min(threads, tasks) > 1, frame[Header.THREADS], 1)
                reserve(frame, Header.SCRATCH, shared + stride * users)
            handed = Cells(fn.stack(I64, 1 + len(self._handed)))
            for position, value in enumerate([entry.table.pointer, *self._handed]):
                fn.store(handed.address(position), value)
            job = [frame.pointer, fn.address_of(self.fn.name), handed.pointer, tasks, threads]
            operands = [
                frame.pointer_in(Header.POOL),
                *job,
                fn.at(frame.pointer_in(Header.SCRATCH), shared, U8),
                stride,
            ]
            fn.call(frame.pointer_in(Header.PARALLEL), VOID, operands)


def _total(sizes: Sizes, parts: list[Size]) -> Value:
    inner = sizes.inner()
    return sum((aligned(inner(part)) for part in parts), sizes.fn.constant(0, I64))


NewTask = Callable[[], Task]
