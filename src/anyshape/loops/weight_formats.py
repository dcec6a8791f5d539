"""The formats in which the packed right operand of a CPU's matmul is stored, as one table.

Packed weights have the shape `[panels, lines, width, terms]`. A panel holds `width` columns, and a
line has one lane of `terms` elements for each. A format says what a column's elements mean.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from anyshape.graph.dtypes import FLOAT32, INT8, INT16, INT32, UINT32, Array, DType
from anyshape.loops.dots import SUM_DTYPES
from anyshape.loops.scalar_builder import NUMPY, ScalarBuilder, V
from anyshape.runtime.dtypes import dtype_named

# Builds the float32 number that a field stands for, from the field's bits in an int32.
Decoder = Callable[[ScalarBuilder[Any], Any], Any]


@dataclass(frozen=True)
class WeightFormat(ABC):
    """Each `block` weights of a column are stored as `block_elements` elements of `dtype`."""

    name: str
    decoded: DType  # the dtype that is multiplied, which selects the `Dot`
    block: int = 1

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abstractmethod
    def block_elements(self) -> int: ...

    @abstractmethod
    def unpack(self, columns: Array) -> Array:
        """Decodes the elements along the last axis to weights. This is the kernels' oracle."""


@dataclass(frozen=True)
class Dense(WeightFormat):
    """Each weight is one element of the dtype `name`, and decoding it is a cast."""

    def __str__(self) -> str:
        return self.name

    @property
    def dtype(self) -> DType:
        return dtype_named(self.name)  # on demand, since bfloat16 takes a second to import

    @property
    def block_elements(self) -> int:
        return 1

    def unpack(self, columns: Array) -> Array:
        return columns.astype(self.decoded)


@dataclass(frozen=True, kw_only=True)
class Quantized(WeightFormat):
    """Each weight is a field of `bits` bits, and means `(decoder(field) - zero point) * scale`.

    A block is stored as uint32 words: its float32 scale, its float32 zero point if the format has
    those, and then its fields, low bits first.
    """

    decoded: DType = FLOAT32
    block: int = 32
    bits: int
    decoder: Decoder
    has_zero_points: bool = False

    def __str__(self) -> str:
        return f"{self.name}_{self.block}"

    @property
    def dtype(self) -> DType:
        return UINT32

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def field_mask(self) -> int:
        return (1 << self.bits) - 1

    @property
    def header_words(self) -> int:
        return 1 + self.has_zero_points

    @property
    def block_elements(self) -> int:
        return self.header_words + self.block // self.per_word

    def rescale(self, b: ScalarBuilder[V], number: V, scale: V, zero_point: V | None = None) -> V:
        """Builds a weight from the decoder's number and the header of its block."""
        centered = number if zero_point is None else b.apply("sub", number, zero_point)
        return b.apply("mul", centered, scale)

    def dequantize(self, words: Array, *header: Array) -> Array:
        """Decodes `[..., blocks, words]`, given the scales and any zero points `[..., blocks]`."""
        fields = words[..., None] >> np.arange(0, 32, self.bits, dtype=np.uint32) & self.field_mask
        numbers = self.decoder(NUMPY, fields.view(INT32))
        weights = self.rescale(NUMPY, numbers, *(x[..., None, None] for x in header))
        return weights.reshape(*words.shape[:-2], words.shape[-2] * self.block)

    def unpack(self, columns: Array) -> Array:
        blocks = columns.reshape(*columns.shape[:-1], -1, self.block_elements)
        header = (blocks[..., n].view(FLOAT32) for n in range(self.header_words))
        return self.dequantize(blocks[..., self.header_words :], *header)


@dataclass(frozen=True, kw_only=True)
class Nibbles(WeightFormat):
    """Bytes in 4.5 bits: a weight is `base + code * step`, on the grid of its `group`.

    A block is two groups. Its first uint32 word has the bytes step, base, step and base. Each
    of the other eight has eight codes. Shifting it and masking it leaves a lane of `decoded` codes.
    """

    decoded: DType = INT8
    block: int = 64
    group: ClassVar[int] = 32

    @property
    def shifts(self) -> list[int]:
        """Where the codes of a word lie, in their order."""
        bits = 8 * self.decoded.itemsize
        return [low + nibble for nibble in range(0, bits, 4) for low in range(0, 32, bits)]

    def __str__(self) -> str:
        return self.name

    @property
    def dtype(self) -> DType:
        return UINT32

    @property
    def block_elements(self) -> int:
        return 9

    def unpack(self, columns: Array) -> Array:
        blocks = columns.reshape(-1, self.block_elements)
        step, base = np.ascontiguousarray(blocks[:, :1]).view(INT8).reshape(-1, 2, 1).swapaxes(0, 1)
        codes = (blocks[:, 1:, None] >> np.array(self.shifts) & 15).reshape(-1, self.group)
        weights: Array = (base + codes * step).astype(self.decoded)
        return weights.reshape(*columns.shape[:-1], -1)


NIBBLES = Nibbles("nibbles")


def _unsigned(b: ScalarBuilder[V], field: V) -> V:
    return b.convert(field, FLOAT32)


def _offset_by(zero: int, b: ScalarBuilder[V], field: V) -> V:
    return b.convert(b.apply("sub", field, b.literal(zero, INT32)), FLOAT32)


_ROWS = [
    *(Dense(name, np.dtype(name)) for name in SUM_DTYPES),
    Dense("bfloat16", FLOAT32),
    Dense("float16", FLOAT32),
    Dense("int16", INT16),
    Dense("int8", INT8),
    NIBBLES,
    Quantized("q2_symmetric", bits=2, decoder=partial(_offset_by, 2)),
    Quantized("q4_symmetric", bits=4, decoder=partial(_offset_by, 8)),
    Quantized("q8_symmetric", bits=8, decoder=partial(_offset_by, 128)),
    Quantized("q2_asymmetric", bits=2, decoder=_unsigned, has_zero_points=True),
    Quantized("q4_asymmetric", bits=4, decoder=_unsigned, has_zero_points=True),
    Quantized("q8_asymmetric", bits=8, decoder=_unsigned, has_zero_points=True),
]
FORMATS: dict[str, WeightFormat] = {row.name: row for row in _ROWS}


def quantized_format(name: str, block: int) -> Quantized:
    """Returns a row of the table with the block size that a model has chosen."""
    row = FORMATS[name]
    assert isinstance(row, Quantized)
    return replace(row, block=block)
