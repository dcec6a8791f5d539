"""Code generation for the host program. A function that stops leaves a status in the frame."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from anyshape.backends.llvm.cells import (
    Cells,
    aligned,
    call_python,
    nanoseconds,
    note_size,
    poll,
    reserve,
)
from anyshape.backends.llvm.ir import I64, PTR, U8, VOID, Module, Value
from anyshape.backends.llvm.saturation import LARGEST, Saturating
from anyshape.backends.llvm.sizes import apply_size_function
from anyshape.host import program as host
from anyshape.runtime.abi import Header, Request

# LLVM's compile time grows faster than the length of a function.
_STEPS_PER_FUNCTION = 50
_ITERATIONS_PER_POLL = 16  # kernels on a CPU poll too
_LARGEST_BUFFER = 2**52  # thousands of them can be added without overflow


def emit_entry(
    module: Module, name: str, steps: Sequence[host.Step], emitter: NewEmitter | None = None
) -> None:
    fn = module.function(name, I64, [PTR], exported=True)
    Cells(fn.parameters[0])[Header.NEXT_POLL] = 0
    fn.call(_emit_steps(module, steps, emitter or StepEmitter), VOID, fn.parameters)
    fn.ret(Cells(fn.parameters[0])[Header.STATUS])


def _emit_steps(module: Module, steps: Sequence[host.Step], new_emitter: NewEmitter) -> str:
    """The name of a new function that runs `steps`."""
    fn = module.function(f"steps{len(module.functions)}", VOID, [PTR], optimised=False)
    emitter = new_emitter(Cells(fn.parameters[0]))
    if len(steps) <= _STEPS_PER_FUNCTION:
        for step in steps:
            emitter.emit(step)
    else:
        for start in range(0, len(steps), _STEPS_PER_FUNCTION):
            emitter.run(steps[start : start + _STEPS_PER_FUNCTION])
    return fn.name


class StepEmitter:
    """Emits host steps for kernels in the same module. A device overrides the data accesses."""

    def __init__(self, frame: Cells) -> None:
        self.frame, self.fn = frame, frame.fn

    def nested(self, frame: Cells) -> StepEmitter:
        """The emitter for a function that this one calls."""
        return StepEmitter(frame)

    def run(self, steps: Sequence[host.Step]) -> None:
        self.call(_emit_steps(self.fn.module, steps, self.nested))

    def call(self, name: str, *arguments: Value) -> None:
        self.fn.call(name, VOID, [self.frame.pointer, *arguments])
        with self.fn.when(self.frame[Header.STATUS].ne(0)):
            self.fn.ret()

    def _stop_if(self, test: Value, status: int) -> None:
        with self.fn.when(test):
            self.frame[Header.STATUS] = status
            self.fn.ret()

    def emit(self, step: host.Step) -> None:
        fn, frame = self.fn, self.frame
        match step:
            case host.Compute():
                self._compute(step)
            case host.Check():
                self._stop_if(frame[step.cell].eq(0), step.status)
            case host.Move():
                frame[step.target] = frame[step.source]
            case host.Read():
                frame[step.target] = fn.load(
                    frame.pointer_in(step.source), U8 if step.is_bool else I64
                ).to(I64)
            case host.ReadTable():
                size = fn.constant(8 * step.count, I64)
                fn.copy(frame.address(step.target), frame.pointer_in(step.source), size)
            case host.Reserve():
                reserve(frame, step.slot, frame[step.size])
            case host.Append():
                size = frame[step.size]
                used = fn.constant(0, I64) if step.start is None else frame[step.start]
                note_size(frame, used + size)
                with fn.when(used + size > frame[step.slot + 1]):  # doubling amortizes the copies
                    reserve(frame, step.slot, used * 2 + size, keep=used)
                self.copy_into(step.slot, used, step.source, size)
            case host.Swap():
                for a, b in ((step.first + n, step.second + n) for n in range(2)):
                    frame[a], frame[b] = frame[b], frame[a]
            case host.Plan():
                self._plan(step)
            case host.Launch():
                self.call(kernel_name(step.kernel), fn.address_of(fn.module.table(step.arguments)))
            case host.Timed():
                self._timed(step)
            case host.CallPython():
                call_python(frame, Request.CALL, step.number)
            case host.Progress():
                call_python(frame, Request.PROGRESS)
            case host.Branch():
                for taken in fn.either(frame[step.test].ne(0)):
                    self.run(step.then if taken else step.otherwise)
            case host.Repeat():
                frame[step.counter], frame[step.go_on] = 0, 1
                with fn.forever() as leave:
                    leave.unless(
                        (frame[step.counter] < frame[step.limit]) & frame[step.go_on].ne(0)
                    )
                    is_due = (frame[step.counter] & _ITERATIONS_PER_POLL - 1).eq(1)
                    with fn.when(is_due), fn.when(~poll(frame)):
                        fn.ret()
                    self.run(step.body)
                    frame[step.counter] = frame[step.counter] + 1

    def copy_into(self, slot: int, offset: Value, source: int, size: Value) -> None:
        fn, frame = self.fn, self.frame
        fn.copy(fn.at(frame.pointer_in(slot), offset, U8), frame.pointer_in(source), size)

    def _timed(self, step: host.Timed) -> None:
        frame, start = self.frame, self._nanoseconds()
        self.emit(step.launch)
        frame[step.record + host.Record.START] = start
        frame[step.record + host.Record.NANOSECONDS] += self._nanoseconds() - start
        frame[step.record + host.Record.COUNT] += 1
        frame[step.record + host.Record.OPERATIONS] += frame[step.operations]
        frame[step.record + host.Record.BYTES] += frame[step.bytes]

    def _nanoseconds(self) -> Value:
        return nanoseconds(self.fn, is_precise=True)

    def _compute(self, step: host.Compute) -> None:
        """Computes a size. Compared operands saturate: exporters write "the end" as 2**63 - 1."""
        polynomials = Saturating(self.fn, {a: self.frame[cell] for a, cell in step.atoms.items()})
        arguments = [polynomials.evaluate(size) for size in step.arguments]
        if step.function in (None, "floordiv", "mod") and polynomials.may_overflow:
            self._stop_if(polynomials.has_overflowed(), step.overflow)
        self.frame[step.cell] = (
            apply_size_function(step.function, arguments) if step.function else arguments[0]
        )

    def _plan(self, step: host.Plan) -> None:
        fn, frame = self.fn, self.frame
        zero = total = largest = fn.constant(0, I64)
        starts: list[Value] = []
        ends: list[Value] = []
        for place in step.places:
            size = (
                fn.constant(min(place.size, LARGEST), I64)
                if isinstance(place.size, int)
                else frame[step.size_cells[place.size]]
            )
            starts.append(functools.reduce(fn.max, (ends[other] for other in place.above), zero))
            ends.append(starts[-1] + aligned(size))
            total, largest = fn.max(total, ends[-1]), fn.max(largest, size)
        reserve(frame, step.slot, fn.select(largest > _LARGEST_BUFFER, largest, total))
        base = frame[step.slot]
        for place, start in zip(step.places, starts, strict=True):
            for cell in place.cells:
                frame[cell] = base + start


NewEmitter = Callable[[Cells], StepEmitter]


def kernel_name(number: int) -> str:
    return f"kernel{number}"
