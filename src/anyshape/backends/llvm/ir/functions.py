"""The builder of one LLVM function: its methods append instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from anyshape.backends.llvm.ir.bodies import Body
from anyshape.backends.llvm.ir.constants import folded, spelled, spelled_vector, wrapped
from anyshape.backends.llvm.ir.values import (
    BIT,
    I32,
    I64,
    PTR,
    U8,
    VOID,
    Operand,
    Type,
    Value,
    Variable,
)

if TYPE_CHECKING:
    from anyshape.backends.llvm.ir.modules import Module

_ARITHMETIC = {  # float, signed, unsigned
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
}
_COMPARISONS = {
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
}


class Function:
    def __init__(
        self,
        module: Module,
        name: str,
        result: Type,
        parameters: Sequence[Type],
        exported: bool,
        optimised: bool,
    ) -> None:
        self.module, self.name, self.result, self._exported = module, name, result, exported
        self.parameters = [Value(self, kind, f"%p{n}") for n, kind in enumerate(parameters)]
        self._optimised = optimised
        self._allocations: list[str] = []
        self.body = Body()
        self._integers: dict[tuple[int, Type], Value] = {}

    def __str__(self) -> str:
        linkage = "" if self._exported else "dso_local "
        head = f"define {linkage}{self.result} @{self.name}({', '.join(map(str, self.parameters))})"
        end = "ret void" if self.result == VOID else "unreachable"
        return "\n".join(
            [
                f"{head} {'' if self._optimised else 'optnone '}#0 {{",
                *self._allocations,
                *self.body,
                end,
                "}",
            ]
        )

    def emit(self, result: Type, instruction: str) -> Value:
        if result.kind != "v":
            return Value(self, result, self.body.define(instruction))
        self.body.append(instruction)
        return Value(self, result, "")

    def pure(self, result: Type, instruction: str, *operands: Value) -> Value:
        """Emits a pure instruction, with CSE. Pass `operands` to hoist one that cannot trap.

        Vectors and floats stay where they are, since a loop has no such register to spare.
        """
        is_hoisted = operands and not result.lanes and not result.is_float
        names = [operand.ref for operand in operands] if is_hoisted else None
        return Value(self, result, self.body.pure(instruction, names))

    # Constants

    def constant(self, number: int | float, type: Type) -> Value:
        if type.is_float:
            return self._literal(float(number), type)
        key = int(number), type
        if key not in self._integers:
            self._integers[key] = self._literal(wrapped(*key), type)
        return self._integers[key]

    def _literal(self, number: int | float, type: Type) -> Value:
        text = spelled(number, type)
        return Value(self, type, f"splat ({type.scalar} {text})" if type.lanes else text, number)

    def vector(self, numbers: Sequence[int | float], element: Type) -> Value:
        return Value(self, element.times(len(numbers)), spelled_vector(numbers, element))

    def address_of(self, name: str) -> Value:
        return Value(self, PTR, f"@{name}")

    def operand(self, value: Operand, type: Type) -> Value:
        if not isinstance(value, Value):
            return self.constant(value, type)
        assert value.type == type, f"expected {type!r}, not {value.type!r}"
        return value

    def _same_type(self, *operands: Operand) -> list[Value]:
        for operand in operands:
            if isinstance(operand, Value):
                return [self.operand(each, operand.type) for each in operands]
        raise TypeError("numbers alone have no type")

    # Arithmetic

    def binary(self, symbol: str, left: Operand, right: Operand) -> Value:
        a, b = self._same_type(left, right)
        has_constant = a.known is not None or b.known is not None
        if has_constant and a.type.kind in "iu" and (result := folded(symbol, a, b)) is not None:
            return result
        column = min("fiup".index(a.type.kind), 2)
        if symbol in _COMPARISONS:
            instruction = f"{_COMPARISONS[symbol][column]} {a}, {b.ref}"
            return self.pure(BIT.times(a.type.lanes), instruction, a, b)
        instruction = f"{_ARITHMETIC[symbol][column]} {a}, {b.ref}"
        may_trap = symbol in "/%" and (b.known is None or b.known <= 0)
        return self.pure(a.type, instruction, *(() if may_trap else (a, b)))

    def select(self, test: Value, then: Operand, otherwise: Operand) -> Value:
        a, b = self._same_type(then, otherwise)
        if test.known is not None:
            return a if test.known else b
        return self.pure(a.type, f"select {test}, {a}, {b}", test, a, b)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """An intrinsic whose operands and result have one type, such as `sqrt` or `fmuladd`."""
        values = self._same_type(*operands)
        return self.call(f"llvm.{name}.{values[0].type.suffix}", values[0].type, values)

    def min(self, a: Operand, b: Operand) -> Value:
        """The minimum, in one instruction. On floats it gives `b` if either is NaN."""
        x, y = self._same_type(a, b)
        return self.select(x < y, x, y)

    def max(self, a: Operand, b: Operand) -> Value:
        """The maximum, in one instruction. On floats it gives `b` if either is NaN."""
        x, y = self._same_type(a, b)
        return self.select(x > y, x, y)

    def multiply_add(self, a: Operand, b: Operand, c: Operand) -> Value:
        x, y, z = self._same_type(a, b, c)
        return self.intrinsic("fmuladd", x, y, z) if x.type.is_float else x * y + z

    def with_overflow(self, operation: str, a: Operand, b: Operand) -> tuple[Value, Value]:
        """A signed `add` or `mul`, and whether it overflowed."""
        x, y = self._same_type(a, b)
        pair, name = f"{{{x.type}, i1}}", f"llvm.s{operation}.with.overflow.{x.type.suffix}"
        both = self.emit(x.type, f"call {pair} @{name}({x}, {y})").ref
        return self.emit(x.type, f"extractvalue {pair} {both}, 0"), self.emit(
            BIT, f"extractvalue {pair} {both}, 1"
        )

    def opaque(self, number: Value) -> Value:
        """The int64 `number`, of which LLVM then knows nothing."""
        return self.emit(I64, f'call i64 asm "", "=r,0"({number}) memory(none)')

    def bitcast(self, value: Value, type: Type) -> Value:
        return self.pure(type, f"bitcast {value} to {type}")

    # Lanes

    def splat(self, value: Value, lanes: int) -> Value:
        """`value` in each of `lanes` lanes; unchanged if it has that many, or if `lanes` is 0."""
        if value.type.lanes == lanes:
            return value
        if value.known is not None:
            return self.constant(value.known, value.type.times(lanes))
        one = self.pure(
            value.type.times(1), f"insertelement {value.type.times(1)} poison, {value}, i32 0"
        )
        picks = f"{I32.times(lanes)} zeroinitializer"
        return self.pure(value.type.times(lanes), f"shufflevector {one}, {one}, {picks}")

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        # Unoptimised, LLVM 22 aborts for AVX2 on some shuffles of narrow lanes with a constant.
        self._optimised |= a.type.bits < 32
        return self.pure(
            a.type.times(len(picks)), f"shufflevector {a}, {b}, {self.vector(picks, I32)}"
        )

    def extract(self, vector: Value, lane: Operand) -> Value:
        return self.emit(vector.type.scalar, f"extractelement {vector}, {self.operand(lane, I64)}")

    def split(self, vector: Value, lanes: int) -> list[Value]:
        if vector.type.lanes == lanes:
            return [vector]
        return [
            self.shuffle(vector, vector, range(n, n + lanes))
            for n in range(0, vector.type.lanes, lanes)
        ]

    def join(self, parts: Sequence[Value]) -> Value:
        """The inverse of `split`, for a power of two of parts."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return self.shuffle(low, high, range(2 * low.type.lanes))

    def reduce(self, operation: str, vector: Value) -> Value:
        """Folds the lanes of integers by `add`, `smax` or another of LLVM's operations."""
        name = f"llvm.vector.reduce.{operation}.{vector.type.suffix}"
        return self.call(name, vector.type.scalar, [vector])

    def any(self, mask: Value) -> Value:
        return self.bitcast(mask, Type("u", mask.type.lanes)).ne(0) if mask.type.lanes else mask

    # Memory

    def stack(self, element: Type, count: int) -> Value:
        ref = self.body.fresh("%s")
        self._allocations.append(f"{ref} = alloca [{count} x {element}], align 64")
        return Value(self, PTR, ref)

    def variable(self, initial: Operand, type: Type = I64) -> Variable:
        type = initial.type if isinstance(initial, Value) else type
        ref = self.body.fresh("%s")
        self._allocations.append(f"{ref} = alloca {type}")
        variable = Variable(Value(self, PTR, ref), type)
        variable.set(initial)
        return variable

    def at(self, pointer: Value, offset: Operand, element: Type) -> Value:
        """`pointer + offset` elements; a vector of offsets gives a vector of pointers."""
        index = offset if isinstance(offset, Value) else self.constant(offset, I64)
        if index.known == 0 and not index.type.lanes:
            return pointer
        return self.pure(
            PTR.times(index.type.lanes),
            f"getelementptr {element.scalar}, {pointer}, {index}",
            pointer,
            index,
        )

    def load(self, pointer: Value, type: Type, mask: Value | None = None) -> Value:
        """A load whose masked-off lanes are zero. A vector of pointers makes it a gather."""
        if mask is None and not pointer.type.lanes:
            return self.emit(type, f"load {type}, {pointer}, align {type.bytes}")
        name = f"llvm.masked.{'gather' if pointer.type.lanes else 'load'}"
        mask = self.constant(1, BIT.times(type.lanes)) if mask is None else mask
        operands = [pointer, self.constant(type.bytes, I32), mask, self.constant(0, type)]
        return self.call(f"{name}.{type.suffix}.{pointer.type.suffix}", type, operands)

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        type = value.type
        if mask is None and not pointer.type.lanes:
            self.emit(VOID, f"store {value}, {pointer}, align {type.bytes}")
            return
        name = f"llvm.masked.{'scatter' if pointer.type.lanes else 'store'}"
        mask = self.constant(1, BIT.times(type.lanes)) if mask is None else mask
        if type.kind in "iu" and type.bits < 64 and "avx512f" in self.module.features:
            # If LLVM 22 sees a mask of one lane, it stores a truncated integer at its former width.
            bits = Type("u", type.lanes)
            mask = self.bitcast(self.opaque(self.bitcast(mask, bits).to(I64)).to(bits), mask.type)
        operands = [value, pointer, self.constant(type.bytes, I32), mask]
        self.call(f"{name}.{type.suffix}.{pointer.type.suffix}", VOID, operands)

    def copy(self, target: Value, source: Value, count: Value) -> None:
        self.call("llvm.memcpy.p0.p0.i64", VOID, [target, source, count, self.constant(0, BIT)])

    def zero(self, target: Value, count: Value) -> None:
        operands = [target, self.constant(0, U8), count, self.constant(0, BIT)]
        self.call("llvm.memset.p0.i64", VOID, operands)

    def pause(self) -> None:
        """Tells the core that this is a spin loop."""
        if "neon" in self.module.features:
            self.call("llvm.aarch64.hint", VOID, [self.constant(1, I32)])
        else:
            self.call("llvm.x86.sse2.pause", VOID, [])

    def prefetch(self, pointer: Value, level: int = 1, writes: bool = False) -> None:
        """Prefetches a line into the cache of `level`. Any address is safe."""
        hints = [self.constant(number, I32) for number in (writes, 4 - level, 1)]
        self.call("llvm.prefetch.p0", VOID, [pointer, *hints])

    def atomic_load(self, pointer: Value) -> Value:
        return self.emit(I64, f"load atomic i64, {pointer} seq_cst, align 8")

    def atomic_store(self, pointer: Value, value: Operand) -> None:
        self.emit(VOID, f"store atomic {self.operand(value, I64)}, {pointer} release, align 8")

    def atomic(self, operation: str, pointer: Value, value: Operand) -> Value:
        """An atomic `add` or `xchg`, which returns the old value."""
        return self.emit(
            I64, f"atomicrmw {operation} {pointer}, {self.operand(value, I64)} seq_cst"
        )

    def compare_and_swap(self, pointer: Value, expected: Operand, new: Operand) -> Value:
        """Whether the int64 at `pointer` was `expected`, and so is now `new`."""
        old, wanted = self.operand(expected, I64), self.operand(new, I64)
        both = self.emit(I64, f"cmpxchg {pointer}, {old}, {wanted} seq_cst seq_cst").ref
        return self.emit(BIT, f"extractvalue {{i64, i1}} {both}, 1")

    # Control

    def call(self, callee: str | Value, result: Type, operands: Sequence[Value | int]) -> Value:
        """Calls a function by name or by pointer. Plain integers are passed as int64."""
        values = [x if isinstance(x, Value) else self.constant(x, I64) for x in operands]
        if isinstance(callee, str):
            self.module.declare(callee, result, [value.type for value in values])
            callee = self.address_of(callee)
        return self.emit(result, f"call {result} {callee.ref}({', '.join(map(str, values))})")

    def call_routine(
        self, name: str, result: Type, operands: Sequence[Operand], body: Callable[[Function], None]
    ) -> Value:
        """Calls a function that depends on its name and the target alone, so programs share it."""
        values = [x if isinstance(x, Value) else self.constant(x, I64) for x in operands]
        types = [value.type for value in values]
        self.module.routines.setdefault(name, lambda m: body(m.function(name, result, types)))
        return self.call(name, result, values)

    def ret(self, value: Operand | None = None) -> None:
        line = "ret void" if value is None else f"ret {self.operand(value, self.result)}"
        self.body.append(line, f"{self.body.fresh('dead')}:")

    def _jump_and_open(self, target: str, label: str) -> None:
        self.body.append(f"br label %{target}", f"{label}:")

    def _branch_and_open(self, test: Value, then: str, otherwise: str) -> None:
        self.body.append(f"br {test}, label %{then}, label %{otherwise}", f"{then}:")

    @contextmanager
    def when(self, test: Value) -> Iterator[None]:
        then, after = map(self.body.fresh, ("then", "after"))
        self._branch_and_open(test, then, after)
        with self.body.inside():
            yield
        self._jump_and_open(after, after)

    def either(self, test: Value) -> Iterator[bool]:
        """`for taken in fn.either(test)` emits the branch for True, then the one for False."""
        then, otherwise, after = map(self.body.fresh, ("then", "else", "after"))
        self._branch_and_open(test, then, otherwise)
        for taken, following in ((True, otherwise), (False, after)):
            with self.body.inside():
                yield taken
            self._jump_and_open(after, following)

    @contextmanager
    def forever(self) -> Iterator[Exit]:
        head, after = map(self.body.fresh, ("loop", "after"))
        with self.body.inside(is_loop=True):
            self._jump_and_open(head, head)
            yield Exit(self, after)
        self._jump_and_open(head, after)

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, opaque: bool = False
    ) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, over int64 with a positive step.

        LLVM cannot tell that an `opaque` loop counts, so it spends no time on strength reduction.
        """
        first, end = self.operand(start, I64), self.operand(stop, I64)
        counter = self.variable(first)
        with self.when(first < end), self.forever() as leave:
            index = counter.get()
            yield index
            following = self.emit(I64, f"add nsw {index}, {self.operand(step, I64).ref}")
            if opaque:
                following = self.opaque(following)
            counter.set(following)
            leave.unless(following < end)


class Exit:
    """The way out of a `forever` loop."""

    def __init__(self, fn: Function, label: str) -> None:
        self._fn, self._label = fn, label

    def unless(self, test: Value) -> None:
        self._fn._branch_and_open(test, self._fn.body.fresh("stay"), self._label)
