"""The host program of a GPU: native code that plans as on a CPU, and launches cubins."""

from __future__ import annotations

import functools
from collections.abc import Sequence, Set
from typing import NamedTuple

from anyshape.backends.llvm.cells import Cells
from anyshape.backends.llvm.host import StepEmitter, kernel_name
from anyshape.backends.llvm.ir import BIT, I64, PTR, U8, VOID, Module, Value
from anyshape.backends.llvm.sizes import Sizes
from anyshape.backends.triton.driver_calls import Driver
from anyshape.backends.triton.routines import Routine
from anyshape.host import program as host
from anyshape.loops.listing import Listing
from anyshape.runtime.abi import Header, Status
from anyshape.runtime.cuda.abi import Cubin, Queue, Record

_MOST_PROGRAMS = 2**31 - 1


class Compiled(NamedTuple):
    routine: Routine
    number: int  # of its cubin
    cubin: Cubin


class GpuSteps(StepEmitter):
    """Emits host steps for a GPU. `on_host` are the cells of inputs that stay in host memory."""

    def __init__(self, frame: Cells, on_host: Set[int]) -> None:
        super().__init__(frame)
        self._on_host = on_host

    def nested(self, frame: Cells) -> StepEmitter:
        return GpuSteps(frame, self._on_host)

    def emit(self, step: host.Step) -> None:
        match step:
            case host.Read() if step.target == step.source:
                pass  # the cell of an input already has its address
            case host.Read() if step.source not in self._on_host:
                self._read(step)
            case host.CallPython():
                self.call("wait_for_kernels")
                super().emit(step)
            case host.Progress():
                pass
            case _:
                super().emit(step)

    def _read(self, step: host.Read) -> None:
        driver, type = Driver(self.frame), U8 if step.is_bool else I64
        place = self.fn.stack(I64, 1)
        driver.call(
            "cuMemcpyDtoHAsync_v2", place, self.frame[step.source], type.bytes, driver.stream
        )
        self.call("wait_for_kernels")
        self.frame[step.target] = self.fn.load(place, type).to(I64)

    def copy_into(self, slot: int, offset: Value, source: int, size: Value) -> None:
        frame, driver = self.frame, Driver(self.frame)
        with self.fn.when(size > 0):
            target = frame[slot] + offset
            driver.call("cuMemcpyDtoDAsync_v2", target, frame[source], size, driver.stream)


def emit_launcher(
    module: Module, number: int, listing: Listing, routines: Sequence[Compiled], record_cells: int
) -> None:
    """The function that a launch of kernel `number` calls, with the table of its arguments."""
    fn = module.function(kernel_name(number), VOID, [PTR, PTR])
    frame, table = map(Cells, fn.parameters)
    queue, first_size = Driver(frame).queue, len(listing.buffers)
    first_failure = first_size + len(listing.sizes)
    arguments = [frame[table[n]] for n in range(first_failure)]
    for n in range(len(listing.failures)):
        arguments.append(queue[Queue.FAILURES_ON_DEVICE] + table[first_failure + n] * 16)
    for routine, cubin_number, cubin in routines:
        sizes = Sizes(fn, dict(zip(routine.sizes, arguments[first_size:], strict=False)))
        programs = sizes(routine.programs)
        holds = [programs > 0, *(sizes(size) >= 0 for size in routine.when)]
        with fn.when(functools.reduce(lambda a, b: a & b, holds, fn.constant(1, BIT))):
            with fn.when(programs > _MOST_PROGRAMS):
                frame[Header.STATUS] = Status.TOO_MANY_PROGRAMS
                fn.ret()
            position = queue[Queue.COUNT] * queue[Queue.IS_KEEPING] * record_cells
            record = Cells(fn.at(queue.pointer_in(Queue.RECORDS), position, I64))
            fn.zero(record.pointer, fn.constant(8 * record_cells, I64))
            record[Record.FUNCTION] = Cells(queue.pointer_in(Queue.FUNCTIONS))[cubin_number]
            record[Record.PROGRAMS], record[Record.THREADS] = programs, cubin.threads
            record[Record.SHARED_BYTES] = cubin.shared_bytes
            for cell, argument in enumerate(arguments, Record.ARGUMENTS):
                record[cell] = argument
            queue[Queue.COUNT] += 1
            with fn.when(queue[Queue.IS_KEEPING].eq(0)):
                fn.call("launch_record", VOID, [frame.pointer, record.pointer])
                with fn.when(frame[Header.STATUS].ne(0)):
                    fn.ret()
