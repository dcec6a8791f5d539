"""DequantizePacked: dequantizes the block formats of GGUF files, by bit arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anyshape.dims import eq
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT32, INT32

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALF_POWERS = [2.0 ** (exponent - 128) for exponent in range(256)]


@dataclass(frozen=True)
class _Blocks:
    """Packed bytes, with one block in each row. The methods' results have the same rows."""

    data: Formula

    def half(self, start: int) -> Formula:
        b, (low, high) = self.data.b, (self.data.slice(1, start + i) for i in (0, 1))
        bits = (low + high * 256).to(np.dtype(np.uint16)).value
        return Formula(b, b.bitcast(bits, np.dtype(np.float16))).to(FLOAT32)

    def signed(self, start: int, count: int) -> Formula:
        return self.data.slice(1, start, count).to(np.dtype(np.int8)).to(INT32)

    def fields(self, start: int, length: int, bits: int, run: int) -> Formula:
        """Unpacks bit fields.

        Each `run` bytes give their lowest fields first, then the next higher.
        """
        rows = self.data.value.shape[0]
        runs = self.data.slice(1, start, length).reshape(rows, length // run, 1, run)
        shifts = self.data.b.constant(np.arange(0, 8, bits)[:, None], INT32)
        fields = runs.apply("shift_right", shifts).apply("bit_and", 2**bits - 1)
        return fields.reshape(rows, length * 8 // bits)


def _look_up(levels: Sequence[float], quantized: Formula) -> Formula:
    return Formula(
        quantized.b, quantized.b.gather(quantized.b.constant(levels, FLOAT32), quantized.value)
    )


def _scaled(quantized: Formula, scales: Formula, shifts: Formula | None = None) -> Formula:
    """Dequantizes. Each scale and shift serves an equal share of a block's values."""
    (rows, count), (_, shares) = quantized.value.shape, scales.value.shape
    assert isinstance(count, int) and isinstance(shares, int)
    y = quantized.to(FLOAT32).reshape(rows, shares, count // shares) * scales.reshape(
        rows, shares, 1
    )
    return y if shifts is None else y + shifts.reshape(rows, shares, 1)


def _five_bits(x: _Blocks, start: int) -> Formula:
    return x.fields(start + 4, 16, 4, 16) + x.fields(start, 4, 1, 1) * 16


def _q2_k(x: _Blocks) -> Formula:
    both = x.fields(0, 16, 4, 16).to(FLOAT32)
    scales, floors = both.slice(1, 0, 16) * x.half(80), both.slice(1, 16, 16) * x.half(82)
    return _scaled(x.fields(16, 64, 2, 32), scales, -floors)


def _q3_k(x: _Blocks) -> Formula:
    scales = x.fields(96, 8, 4, 8) + x.fields(104, 4, 2, 4) * 16 - 32
    quantized = x.fields(32, 64, 2, 32) + x.fields(0, 32, 1, 32) * 4 - 4
    return _scaled(quantized, scales.to(FLOAT32) * x.half(108))


def _with_six_bit_scales(x: _Blocks, quantized: Formula) -> Formula:
    """Eight scales and eight floors in 12 bytes. The last four of each are stored in two parts."""
    b, nibbles = quantized.b, x.fields(12, 4, 4, 4)

    def unpacked(which: int) -> Formula:
        first = x.data.slice(1, 4 + 4 * which, 4)
        last = nibbles.slice(1, 4 * which, 4) + first.apply("shift_right", 6) * 16
        numbers = Formula(b, b.concat([first.apply("bit_and", 63).value, last.value], 1))
        return numbers.to(FLOAT32) * x.half(2 * which)

    return _scaled(quantized, unpacked(0), -unpacked(1))


def _q6_k(x: _Blocks) -> Formula:
    quantized = x.fields(0, 128, 4, 64) + x.fields(128, 64, 2, 32) * 16 - 32
    return _scaled(quantized, x.signed(192, 16).to(FLOAT32) * x.half(208))


def _iq4_xs(x: _Blocks) -> Formula:
    scales = x.fields(4, 4, 4, 1) + x.fields(2, 2, 2, 1) * 16 - 32
    levels = _look_up(_NONLINEAR_LEVELS, x.fields(8, 128, 4, 16))
    return _scaled(levels, scales.to(FLOAT32) * x.half(0))


def _mxfp4(x: _Blocks) -> Formula:
    levels = _look_up(_TWICE_FLOAT4, x.fields(1, 16, 4, 16))
    return _scaled(levels, _look_up(_HALF_POWERS, x.data.slice(1, 0)))


class _Format(NamedTuple):
    elements: int
    bytes: int
    decode: Callable[[_Blocks], Formula]


_FORMATS = {
    "q1_0": _Format(128, 18, lambda x: _scaled(x.fields(2, 16, 1, 1) * 2 - 1, x.half(0))),
    "q2_0": _Format(64, 18, lambda x: _scaled(x.fields(2, 16, 2, 1) - 1, x.half(0))),
    "q4_0": _Format(32, 18, lambda x: _scaled(x.fields(2, 16, 4, 16) - 8, x.half(0))),
    "q4_1": _Format(32, 20, lambda x: _scaled(x.fields(4, 16, 4, 16), x.half(0), x.half(2))),
    "q5_0": _Format(32, 22, lambda x: _scaled(_five_bits(x, 2) - 16, x.half(0))),
    "q5_1": _Format(32, 24, lambda x: _scaled(_five_bits(x, 4), x.half(0), x.half(2))),
    "q8_0": _Format(32, 34, lambda x: _scaled(x.signed(2, 32), x.half(0))),
    "q8_1": _Format(32, 36, lambda x: _scaled(x.signed(4, 32), x.half(0))),
    "q2_k": _Format(256, 84, _q2_k),
    "q3_k": _Format(256, 110, _q3_k),
    "q4_k": _Format(256, 144, lambda x: _with_six_bit_scales(x, x.fields(16, 128, 4, 32))),
    "q5_k": _Format(
        256,
        176,
        lambda x: _with_six_bit_scales(x, x.fields(48, 128, 4, 32) + x.fields(16, 32, 1, 32) * 16),
    ),
    "q6_k": _Format(256, 210, _q6_k),
    "iq4_nl": _Format(
        32, 18, lambda x: _scaled(_look_up(_NONLINEAR_LEVELS, x.fields(2, 16, 4, 16)), x.half(0))
    ),
    "iq4_xs": _Format(256, 136, _iq4_xs),
    "tq2_0": _Format(256, 66, lambda x: _scaled(x.fields(0, 64, 2, 32) - 1, x.half(64))),
    "mxfp4": _Format(32, 17, _mxfp4),
}


@converter("DequantizePacked", limits="no iq1, iq2, iq3, tq1_0, q8_k or nvfp4 formats")
def dequantize_packed(n: NodeContext) -> Value:
    x, name, shape = n[0], n.text("format"), n.integers("shape")
    family, _, kind = name.partition(":")
    if family != "gguf" or kind not in _FORMATS:
        n.unsupported(f"the format '{name}'")
    elements, width, decode = _FORMATS[kind]
    n.expect(x.dtype == np.uint8, f"the input must be uint8, not {x.dtype}")
    whole = bool(shape) and min(shape) >= 0 and shape[-1] % elements == 0
    n.expect(whole, f"the rows of {shape} must be whole blocks of {elements} elements")
    count = math.prod(shape) // elements
    n.facts.require(eq(x.count, count * width), "the input must be exactly the tensor's blocks")
    y = decode(_Blocks(Formula(n.b, x).reshape(count, width).to(INT32)))
    return y.reshape(*shape).to(n.dtype("output_dtype", FLOAT32)).value
