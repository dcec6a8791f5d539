"""What the IR builder works out by itself must be what the processor would have."""

import ctypes
import itertools

import pytest

from anyshape.backends.llvm.assembler import assemble
from anyshape.backends.llvm.ir import BIT, I32, I64, PTR, U8, U64, VOID, Module
from anyshape.runtime.loader import Library
from anyshape.target import host_target

SYMBOLS = "+ - * / % & | ^ << >> == != < <= > >=".split()


def run(module, count):
    library, results = Library(assemble(str(module), host_target())), (ctypes.c_int64 * count)()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("f"))(results)
    return list(results)


@pytest.mark.parametrize("type", [BIT, U8, I32, U64], ids=lambda type: type.kind + str(type.bits))
def test_folded_constants_equal_computed_ones(type):
    module = Module(host_target())
    fn = module.function("f", VOID, [PTR], exported=True, optimised=False)
    numbers, count = [fn.constant(n, type) for n in (0, 1, -1, 7, 2 ** (type.bits - 1))], 0
    for symbol, a, b in itertools.product(SYMBOLS, numbers, numbers):
        if symbol in "/%" and b.known <= 0:
            continue
        if symbol in ("<<", ">>") and not 0 <= b.known < type.bits:
            continue
        x, y = (fn.variable(each).get() for each in (a, b))
        for left, right in ((x, y), (a, y), (x, b), (a, b)):
            fn.store(fn.at(fn.parameters[0], count, I64), fn.binary(symbol, left, right).to(I64))
            count += 1
    results = run(module, count)
    assert results[0::4] == results[1::4] == results[2::4] == results[3::4]


def test_an_instruction_is_reused_only_where_it_has_surely_run():
    module = Module(host_target())
    fn = module.function("f", VOID, [PTR], exported=True)
    (out,) = fn.parameters
    zero = fn.load(out, I64)
    assert (zero + 1).ref == (zero + 1).ref
    with fn.when(zero > 0):
        fn.store(out, zero + 2)
    for taken in fn.either(zero > 0):
        fn.store(fn.at(out, 1 + taken, I64), zero + 3)
    with fn.loop(0, zero):
        fn.store(out, zero + 4)
    fn.store(out, (zero + 2) * (zero + 3) * (zero + 4))
    assert run(module, 3) == [24, 3, 0]


def test_index_arithmetic_leaves_its_loops_but_a_division_keeps_its_guard():
    module = Module(host_target())
    fn = module.function("f", VOID, [PTR], exported=True, optimised=False)
    (out,) = fn.parameters
    zero = fn.load(out, I64)
    with fn.loop(0, 3) as i, fn.loop(0, 2) as j:
        fixed, outer = zero + 5, i * 7
        fn.store(out, fn.load(out, I64) + fixed + outer + j)
        with fn.when(zero.ne(0)):
            quotient = fixed / zero
            fn.store(out, quotient)
    text = str(module)
    loops_before = [
        text[: text.index(f"{x.ref} =")].count("\nloop") for x in (fixed, outer, quotient)
    ]
    assert loops_before == [0, 1, 2]
    assert run(module, 1) == [6 * 5 + 2 * 21 + 3]
