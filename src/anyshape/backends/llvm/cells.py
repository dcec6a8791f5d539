"""Generated code's access to the frame, and its callbacks to Python."""

from __future__ import annotations

from anyshape.backends.llvm.ir import I32, I64, PTR, VOID, Function, Operand, Value
from anyshape.runtime.abi import ALIGNMENT, Header, Request, Status
from anyshape.runtime.system import clocks

_ASK = "ask_python"
_POLL_NANOSECONDS = 100_000_000


class Cells:
    """An array of int64, such as the frame."""

    def __init__(self, pointer: Value) -> None:
        self.fn, self.pointer = pointer.fn, pointer

    def address(self, cell: Operand) -> Value:
        return self.fn.at(self.pointer, cell, I64)

    def __getitem__(self, cell: Operand) -> Value:
        return self.fn.load(self.address(cell), I64)

    def __setitem__(self, cell: Operand, value: Operand) -> None:
        self.fn.store(self.address(cell), self.fn.operand(value, I64))

    def pointer_in(self, cell: Operand) -> Value:
        return self.fn.load(self.address(cell), PTR)


def aligned(size: Value) -> Value:
    return (size + (ALIGNMENT - 1)) & -ALIGNMENT


def reserve(frame: Cells, slot: int, size: Value, keep: Operand = 0) -> None:
    """Grows `slot` to at least `size` bytes. The generated function returns if that fails."""
    fn = frame.fn
    note_size(frame, size)
    with fn.when(size > frame[slot + 1]):
        call_python(frame, Request.GROW, slot, size, keep)


def note_size(frame: Cells, size: Value) -> None:
    frame[Header.LARGEST] = frame.fn.max(frame[Header.LARGEST], size)


def call_python(frame: Cells, request: Request, *arguments: Operand) -> None:
    """Calls back to Python. The generated function returns if Python does not answer."""
    with frame.fn.when(~_ask(frame, request, *arguments)):
        frame.fn.ret()


def poll(frame: Cells) -> Value:
    """Whether the run may go on. Python is asked ten times a second; else this reads a clock."""
    fn = frame.fn
    now, due = nanoseconds(fn, is_precise=False), frame[Header.NEXT_POLL]
    with fn.when(now >= due):
        frame[Header.NEXT_POLL] = now + _POLL_NANOSECONDS
        with fn.when(due.ne(0)):
            _ask(frame, Request.POLL)
    return frame[Header.STATUS].ne(Status.PYTHON_ERROR)


def nanoseconds(fn: Function, is_precise: bool) -> Value:
    clock, now = clocks.clock_of(fn.module.triple, is_precise), Cells(fn.stack(I64, 2))
    if isinstance(clock, clocks.PosixClock):
        fn.call("clock_gettime", I32, [fn.constant(clock.number, I32), now.pointer])
        return now[0] * 10**9 + now[1]
    fn.call(clock.ticks, I32, [now.pointer])
    if isinstance(clock.ticks_per_second, int):
        return now[0] * (10**9 // clock.ticks_per_second)
    fn.call(clock.ticks_per_second, I32, [now.address(1)])
    ticks, rate = now[0], now[1]
    return ticks / rate * 10**9 + ticks % rate * 10**9 / rate


def _ask(frame: Cells, request: Request, *arguments: Operand) -> Value:
    fn = frame.fn
    if _ASK not in fn.module.functions:
        _define_ask(fn.module.function(_ASK, I64, [PTR, I64, I64, I64, I64]))
    numbers = [fn.operand(x, I64) for x in (request, *arguments, 0, 0, 0)]
    return fn.call(_ASK, I64, [frame.pointer, *numbers[:4]]).ne(0)


def _define_ask(fn: Function) -> None:
    frame, (request, *arguments) = Cells(fn.parameters[0]), fn.parameters[1:]
    for cell, argument in enumerate(arguments, Header.ARGUMENTS):
        frame[cell] = argument
    frame[Header.ANSWERED] = 0
    # A daemon thread may outlive the interpreter, which must then not be entered.
    is_there = fn.call("Py_IsInitialized", I32, []).ne(0)
    with fn.when(is_there & frame[Header.STATUS].ne(Status.PYTHON_ERROR)):
        fn.call(frame.pointer_in(Header.CALLBACK), VOID, [request])
    with fn.when(frame[Header.ANSWERED].eq(0)):
        frame[Header.STATUS] = Status.PYTHON_ERROR
    fn.ret(frame[Header.ANSWERED])
