"""Exact sums of products of bytes, with the best instructions that the target has."""

from __future__ import annotations

from anyshape.backends.llvm.ir import U16, Type, Value

_I8, _I16 = Type("i", 8), Type("i", 16)
_PAIRED_PRODUCTS = {
    128: "llvm.x86.sse2.pmadd.wd",
    256: "llvm.x86.avx2.pmadd.wd",
    512: "llvm.x86.avx512.pmaddw.d.512",
}


def add_byte_products(left: Value, signed: Value, total: Value) -> Value:
    """Adds to each int32 lane of `total` the products of the four bytes in that lane.

    The bytes of `left` are as `passes.byte_products.left_byte_type` says.
    """
    fn, features, lanes = total.fn, total.fn.module.features, total.type.lanes
    bits = 32 * lanes
    if not features.isdisjoint(["avx512vnni", "avxvnni"] if bits < 512 else ["avx512vnni"]):
        return fn.call(f"llvm.x86.avx512.vpdpbusd.{bits}", total.type, [total, left, signed])
    if "sse2" in features and (bits < 512 or "avx512bw" in features):
        # Through 16 bits, since the instruction that multiplies bytes saturates.
        a, b = fn.bitcast(left, U16.times(2 * lanes)), fn.bitcast(signed, _I16.times(2 * lanes))
        for pair in ((a & 0xFF, b << 8 >> 8), (a >> 8, b >> 8)):
            total += fn.call(_PAIRED_PRODUCTS[bits], total.type, pair)
        return total
    if "dotprod" in features:
        operands = [fn.bitcast(word, _I8.times(4 * lanes)) for word in (left, signed)]
        return fn.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, [total, *operands])
    for shift in (24, 16, 8, 0):
        factor = left << shift >> 24 if "neon" in features else left >> 24 - shift & 0xFF
        total += factor * (signed << shift >> 24)
    return total
