"""Emits the instructions of the `Dot` table. Each operand arrives in the vector type of the sum."""

from __future__ import annotations

from collections.abc import Callable

from anyshape.backends.llvm.ir import U16, Type, Value
from anyshape.graph import DType
from anyshape.loops.dots import Dot

_I8, _I16 = Type("i", 8), Type("i", 16)
_PMADDWD = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}
_PMADDUBSW = {
    4: "llvm.x86.ssse3.pmadd.ub.sw.128",
    8: "llvm.x86.avx2.pmadd.ub.sw",
    16: "llvm.x86.avx512.pmaddubs.w.512",
}


def _multiply_add(dot: Dot, left: Value, right: Value, total: Value) -> Value:
    return total.fn.multiply_add(left, right, total)


def _vpdpbusd(dot: Dot, left: Value, right: Value, total: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.type.lanes}"
    return total.fn.call(name, total.type, [total, left, right])


def _vpdpwssd(dot: Dot, left: Value, right: Value, total: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpwssd.{32 * total.type.lanes}"
    return total.fn.call(name, total.type, [total, left, right])


def _vdpbf16ps(dot: Dot, left: Value, right: Value, total: Value) -> Value:
    operands = [total.fn.bitcast(x, _I16.times(2 * total.type.lanes)) for x in (left, right)]
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.type.lanes}"
    return total.fn.call(name, total.type, [total, *operands])


def _pmaddubsw(dot: Dot, left: Value, right: Value, total: Value) -> Value:
    fn, lanes = total.fn, total.type.lanes
    operands = [fn.bitcast(x, _I8.times(4 * lanes)) for x in (left, right)]
    pairs = fn.call(_PMADDUBSW[lanes], _I16.times(2 * lanes), operands)
    return total + fn.call(_PMADDWD[lanes], total.type, [pairs, fn.constant(1, pairs.type)])


def _pmaddwd(dot: Dot, left: Value, right: Value, total: Value) -> Value:
    """Bytes are widened to 16 bits, because `pmaddubsw` saturates on weights of a full 8 bits."""
    fn, lanes = total.fn, total.type.lanes
    a, b = fn.bitcast(left, U16.times(2 * lanes)), fn.bitcast(right, _I16.times(2 * lanes))
    for pair in [(a, b)] if dot.terms == 2 else [(a & 0xFF, b << 8 >> 8), (a >> 8, b >> 8)]:
        total += fn.call(_PMADDWD[lanes], total.type, pair)
    return total


def _sdot(dot: Dot, left: Value, right: Value, total: Value) -> Value:
    operands = [total.fn.bitcast(x, _I8.times(4 * total.type.lanes)) for x in (left, right)]
    return total.fn.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, [total, *operands])


def _smull(dot: Dot, left: Value, right: Value, total: Value) -> Value:
    """Two products of bytes fit 16 bits, unless all four are -128."""
    fn, count = total.fn, 4 * total.type.lanes
    a, b = (fn.bitcast(x, _I8.times(count)).to(_I16) for x in (left, right))
    halves = fn.split(a * b, count // 2)
    pairs = fn.call("llvm.aarch64.neon.addp.v8i16", halves[0].type, halves)
    return total + fn.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", total.type, [pairs])


def _shift_multiply_add(dot: Dot, left: Value, right: Value, total: Value) -> Value:
    """Shifts each byte out of its lane, for CPUs that have no dot instruction."""

    def byte(lane: Value, dtype: DType, low: int) -> Value:
        return lane << 24 - low >> 24 if dtype.kind == "i" else lane >> low & 0xFF

    for low in (0, 8, 16, 24):
        total += byte(left, dot.left, low) * byte(right, dot.right, low)
    return total


_INSTRUCTIONS: dict[str, Callable[[Dot, Value, Value, Value], Value]] = {
    "multiply_add": _multiply_add,
    "vpdpbusd": _vpdpbusd,
    "vpdpwssd": _vpdpwssd,
    "vdpbf16ps": _vdpbf16ps,
    "smull": _smull,
    "pmaddubsw": _pmaddubsw,
    "pmaddwd": _pmaddwd,
    "sdot": _sdot,
    "shift_multiply_add": _shift_multiply_add,
}


def emit_dot(dot: Dot, left: Value, right: Value, total: Value) -> Value:
    """Returns `total` plus, in each lane, the products of the terms in that lane."""
    return _INSTRUCTIONS[dot.instruction](dot, left, right, total)
