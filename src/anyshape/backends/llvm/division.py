"""Integer division that never traps."""

from __future__ import annotations

from anyshape.backends.llvm.ir import Value


def floor_divide(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's `divmod`. A zero divisor gives `(0, a)` and does not trap."""
    fn = a.fn
    if isinstance(b.known, int) and b.known > 0 and b.known.bit_count() == 1:
        return a >> b.known.bit_length() - 1, a & b.known - 1
    quotient = truncated_quotient(a, b)
    rest = a - quotient * b
    if isinstance(b.known, int) and b.known > 0 and a.type.kind == "i":
        sign = rest >> a.type.bits - 1
        return quotient + sign, rest + (sign & b)
    overshot = rest.ne(0) & ((rest ^ b) < 0) & b.ne(0)
    return fn.select(overshot, quotient - 1, quotient), fn.select(overshot, rest + b, rest)


def truncated_quotient(a: Value, b: Value) -> Value:
    fn = a.fn
    if isinstance(b.known, int) and b.known > 0:
        return a / b
    # The hardware traps on 0, and on -1 under the smallest number.
    traps = b.eq(0) | b.eq(-1) if a.type.kind == "i" else b.eq(0)
    return fn.select(traps, a * b, a / fn.select(traps, 1, b))
