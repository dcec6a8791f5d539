"""A typed builder for Triton source. Every name in the source is made here.

Pure expressions get CSE, loop-invariant code motion and dead code elimination: each is written
once, in the outermost loop that has all its operands, and only if it is used.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from anyshape.backends.triton.values import (
    BIT,
    I32,
    I64,
    Block,
    Name,
    Operand,
    Type,
    Value,
    Variable,
    common_shape,
)

_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_FOLDED = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_VALUE_NAME = re.compile(r"\bv\d+\b")
_PREAMBLE = """\
import triton
import triton.language as tl
from triton.language.{} import libdevice


@triton.jit
def multiply(a, b):
    return a * b
"""


def preamble(for_gpu: bool) -> str:
    return _PREAMBLE.format("extra" if for_gpu else "extra.ascend")


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Function:
    def __init__(self, name: str, for_gpu: bool) -> None:
        self.name, self.for_gpu = name, for_gpu
        self.parameters: list[Value] = []
        self._scopes = [_Scope()]
        self._pure_lines: set[str] = set()
        self._count = 0

    def __str__(self) -> str:
        sizes = [x.name for x in self.parameters if not x.type.is_pointer]
        typed = [x.name if x.type.is_pointer else f"{x}: {x.type}" for x in self.parameters]
        # Where Triton compiles at the first launch, it would do so again for a size of 1.
        decorator = "@triton.jit" if self.for_gpu else f"@triton.jit(do_not_specialize={sizes})"
        head = f"def {self.name}({', '.join(typed)}):"
        types = f"    # {', '.join(x.type.signature for x in self.parameters)}"
        body = [f"    {line}" for line in self._live_lines() or ["pass"]]
        return "\n".join([preamble(self.for_gpu), "", decorator, head, types, *body, ""])

    def _live_lines(self) -> list[str]:
        live: list[str] = []
        used: set[str] = set()
        for line in reversed(self._scopes[0].lines):
            names = _VALUE_NAME.findall(line)
            if line.strip() not in self._pure_lines or names[0] in used:
                live.append(line)
                used.update(names)
        return live[::-1]

    def parameter(self, role: str, number: int, type: Type) -> Value:
        self.parameters.append(Value(self, type, (), f"{role}{number}", 0))
        return self.parameters[-1]

    def _fresh(self, type: Type, shape: Block, depth: int) -> Value:
        self._count += 1
        return Value(self, type, shape, f"v{self._count}", depth)

    def pure(self, type: Type, shape: Block, text: str, operands: Sequence[object]) -> Value:
        depth = max((x.depth for x in operands if isinstance(x, Value)), default=0)
        scope = self._scopes[depth]
        if text not in scope.known:
            scope.known[text] = self._fresh(type, shape, depth)
            scope.lines.append(f"{scope.known[text]} = {text}")
            self._pure_lines.add(scope.lines[-1])
        return scope.known[text]

    def ordered(self, type: Type, shape: Block, text: str) -> Value:
        """An expression that is evaluated exactly here: it is never hoisted, shared or dropped."""
        value = self._fresh(type, shape, len(self._scopes) - 1)
        self.statement(f"{value} = {text}")
        return value

    def statement(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def call(
        self, function: str, type: Type, shape: Block, *operands: object, **options: object
    ) -> Value:
        every = [*operands, *options.values()]
        return self.pure(type, shape, _call(function, operands, options), every)

    def map(self, function: str, *operands: Operand, **options: object) -> Value:
        """A function whose operands and result have one type."""
        values = self._same_type(*operands)
        return self.call(function, values[0].type, common_shape(*values), *values, **options)

    def constant(self, number: int | float, type: Type, shape: Block = ()) -> Value:
        number = float(number) if type.is_float else int(number)
        if type.is_float and (not math.isfinite(number) or repr(number) == "-0.0"):
            bits = np.array(number, f"f{type.bits // 8}").view(f"i{type.bits // 8}")
            return self.constant(int(bits), Type("int", type.bits), shape).bits_as(type)
        value = self.call("tl.full", type, shape, shape, number, Name(str(type)))
        value.known = None if shape else number
        return value

    def operand(self, value: Operand, type: Type) -> Value:
        if not isinstance(value, Value):
            return self.constant(value, type)
        assert value.type == type, f"expected {type!r}, not {value.type!r}"
        return value

    def _same_type(self, *operands: Operand) -> list[Value]:
        type = next(operand.type for operand in operands if isinstance(operand, Value))
        return [self.operand(operand, type) for operand in operands]

    def binary(self, symbol: str, left: Operand, right: Operand) -> Value:
        if isinstance(left, Value) and left.type.is_pointer:
            return self._offset(left, right)
        if isinstance(left, Value) and left.type in (I32, I64):
            number = right.known if isinstance(right, Value) else right
            if (symbol, number) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
                return left
            if (symbol, number) in (("*", 0), ("%", 1)):
                return self.constant(0, left.type, left.shape)
            if symbol in _FOLDED and left.known is not None and number is not None:
                half = 2 ** (left.type.bits - 1)
                exact = _FOLDED[symbol](left.known, number)
                return self.constant((exact + half) % (2 * half) - half, left.type)
            if isinstance(number, int) and abs(number) < 2**31:
                type = BIT if symbol in _COMPARISONS else left.type
                return self.pure(type, left.shape, f"{left} {symbol} {number}", [left])
        a, b = self._same_type(left, right)
        type = BIT if symbol in _COMPARISONS else a.type
        return self.pure(type, common_shape(a, b), f"{a} {symbol} {b}", [a, b])

    def _offset(self, pointer: Value, offset: Operand) -> Value:
        step = offset if isinstance(offset, Value) else self.constant(offset, I64)
        if step.known == 0:
            return pointer
        shape = common_shape(pointer, step)
        return self.pure(pointer.type, shape, f"{pointer} + {step}", [pointer, step])

    def where(self, test: Value | None, then: Operand, otherwise: Operand) -> Value:
        a, b = self._same_type(then, otherwise)
        if test is None:
            return a
        return self.call("tl.where", a.type, common_shape(test, a, b), test, a, b)

    def lanes(self, count: int, dimension: int, rank: int) -> Value:
        """`0, 1, ..., count - 1` along one dimension of a block."""
        line = self.call("tl.arange", I32, (count,), 0, count)
        if rank == 1:
            return line
        shape, index = ((count, 1), ":, None") if dimension == 0 else ((1, count), "None, :")
        return self.pure(I32, shape, f"{line}[{index}]", [line])

    def load(self, pointer: Value, mask: Value | None, stays_here: bool = False) -> Value:
        """A load whose masked-off lanes are zero."""
        shape, type = common_shape(pointer, mask), pointer.type._replace(is_pointer=False)
        options = {} if mask is None else {"mask": mask.spread(shape), "other": 0}
        if mask is not None and not shape and not self.for_gpu:  # an NPU would read it anyway
            result = Variable(self.constant(0, type))
            with self.when(mask):
                result.set(self.load(pointer, None, stays_here=True))
            return result.get()
        if stays_here:
            return self.ordered(type, shape, _call("tl.load", [pointer.spread(shape)], options))
        return self.call("tl.load", type, shape, pointer.spread(shape), **options)

    def store(self, pointer: Value, value: Value, mask: Value | None = None, **hints: str) -> None:
        self.statement(self._write("tl.store", pointer, value, mask, **hints)[1])

    def atomic(self, operation: str, pointer: Value, value: Value, mask: Value | None) -> Value:
        """An atomic `add`, `max` or `min`, which returns the old value."""
        name = f"tl.atomic_{operation}"
        return self.ordered(value.type, *self._write(name, pointer, value, mask, sem="relaxed"))

    def _write(
        self, function: str, pointer: Value, value: Value, mask: Value | None, **options: object
    ) -> tuple[Block, str]:
        assert pointer.type == value.type.pointer, (pointer.type, value.type)
        shape = common_shape(pointer, value, mask)
        if mask is not None:
            options["mask"] = mask.spread(shape)
        return shape, _call(function, [pointer.spread(shape), value.spread(shape)], options)

    def barrier(self) -> None:
        """A barrier, after which each thread of a program sees what the others have stored."""
        if self.for_gpu:
            self.statement("tl.debug_barrier()")

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._scopes.append(_Scope())
        yield
        body = self._scopes.pop().lines
        body += ["pass"] * all(line in self._pure_lines for line in body)  # those may all be dead
        self._scopes[-1].lines += [head, *(f"    {line}" for line in body)]

    @contextmanager
    def loop(self, start: Operand, stop: Value, step: Operand = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, in the type of `stop`."""
        counter = self._fresh(stop.type, (), len(self._scopes))
        bounds = [x.known if x.known is not None else x for x in self._same_type(start, stop, step)]
        with self._block(f"for {counter} in range({', '.join(map(repr, bounds))}):"):
            # The interpreter counts with Python's integers.
            yield self.call("tl.cast", stop.type, (), counter, Name(str(stop.type)))

    @contextmanager
    def when(self, test: Value) -> Iterator[None]:
        """A branch. Pure expressions, including loads of read-only memory, may be hoisted out."""
        assert not test.shape
        with self._block(f"if {test}:"):
            yield


def _call(function: str, operands: Sequence[object], options: dict[str, object]) -> str:
    named = [f"{name}={value!r}" for name, value in options.items()]
    return f"{function}({', '.join([*map(repr, operands), *named])})"
