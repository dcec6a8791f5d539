"""A function's access to the frame, and its calls back to Python."""

from __future__ import annotations

from anyshape.backends.native.llvm import I64, PTR, VOID, Operand, Value
from anyshape.runtime.abi import ALIGNMENT, Header, Status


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
    """Grows `slot` to `size` bytes if it is smaller. Returns from the function if that fails."""
    fn = frame.fn
    with fn.when(size > frame[slot + 1]):
        call_python(frame, Header.GROW, [slot, size, fn.operand(keep, I64)])


def call_python(frame: Cells, callback: Header, arguments: list[Value | int]) -> None:
    fn = frame.fn
    frame[Header.ANSWERED] = 0
    fn.call(frame.pointer_in(callback), VOID, arguments)
    with fn.when(frame[Header.ANSWERED].eq(0)):
        frame[Header.STATUS] = Status.PYTHON_ERROR
        fn.ret()
