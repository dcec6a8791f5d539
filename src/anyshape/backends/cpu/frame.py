"""A kernel's access to its arguments and scratch memory."""

from __future__ import annotations

from collections.abc import Callable

from anyshape.backends.native.cells import Cells, aligned, reserve
from anyshape.backends.native.llvm import I64, PTR, U8, VOID, Function, Module, Value
from anyshape.backends.native.sizes import Sizes
from anyshape.dims import Size
from anyshape.loops import Buffer, Failure
from anyshape.loops.listing import Listing
from anyshape.runtime.abi import Header
from anyshape.target import Target


class KernelFunction:
    """A function that starts with (frame, table), where the table names a kernel's arguments."""

    def __init__(self, fn: Function, listing: Listing, target: Target) -> None:
        self.fn, self.listing, self.target = fn, listing, target
        self.frame, self.table = Cells(fn.parameters[0]), Cells(fn.parameters[1])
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

    def __init__(self, module: Module, name: str, listing: Listing, target: Target) -> None:
        super().__init__(
            module.function(name, VOID, [PTR, PTR, I64, I64, I64, PTR]), listing, target
        )
        self.number, self.count, self.previous, self._scratch = self.fn.parameters[2:]
        self._reserved: list[Size] = []

    def scratch(self, size: Size) -> Value:
        """`size` bytes that belong to the thread, and keep their contents between its tasks."""
        self._reserved.append(size)
        return self.fn.at(self._scratch, _total(self.sizes, self._reserved[:-1]), U8)

    def launch(self, entry: KernelFunction, tasks: Value, threads: Value) -> None:
        """Emits, in `entry`, the call that runs all tasks."""
        fn, frame = entry.fn, entry.frame
        stride = _total(entry.sizes, self._reserved)
        with fn.when(tasks > 0):
            if self._reserved:
                reserve(frame, Header.SCRATCH, stride * frame[Header.THREADS])
            job = [frame.pointer, fn.address_of(self.fn.name), entry.table.pointer, tasks, threads]
            operands = [
                frame.pointer_in(Header.POOL),
                *job,
                frame.pointer_in(Header.SCRATCH),
                stride,
            ]
            fn.call(frame.pointer_in(Header.PARALLEL), VOID, operands)


def _total(sizes: Sizes, parts: list[Size]) -> Value:
    inner = sizes.inner()
    return sum((aligned(inner(part)) for part in parts), sizes.fn.constant(0, I64))


NewTask = Callable[[], Task]
