"""Weights that are stored as codes of a few bits, with a scale for each block of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.dims import Facts, Shape
from anyshape.graph import Array, TensorType
from anyshape.graph.dtypes import FLOAT32, INT64
from anyshape.loops import Term
from anyshape.loops.kernels import BlockCodes
from anyshape.primitives.base import Fusible, Site


@dataclass(frozen=True)
class Dequantize(Fusible):
    """`(code - zero) * scale` as float32 `[columns, blocks * block]`.

    The operands are uint32 words `[columns, blocks, words]`, then float32 scales and, if the codes
    have them, zero points `[columns, blocks]`. A CPU's products read the codes as they are.
    """

    codes: BlockCodes

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        columns, blocks, _ = operands[0].shape
        return TensorType(FLOAT32, (columns, blocks * self.codes.block))

    def evaluate(self, *operands: Array) -> Array:
        (words, scales, *zeros), codes = operands, self.codes
        shifts = np.arange(0, 32, codes.bits, dtype=np.uint32)
        steps = (words[..., None] >> shifts & (1 << codes.bits) - 1).astype(FLOAT32)
        steps -= zeros[0][..., None, None] if zeros else codes.usual_zero
        return np.reshape(
            steps * scales[..., None, None], (len(words), words.shape[1] * codes.block)
        )

    def lower(self, site: Site, index: Shape) -> Term:
        terms, codes, (column, k) = site.terms, self.codes, index
        block, within = terms.facts.divide(k, codes.block)
        word, place = terms.facts.divide(within, codes.per_word)
        bits = terms.convert(site.read(0, (column, block, word)), INT64)
        bits = terms.apply("shift_right", bits, terms.index(place * codes.bits))
        code = terms.apply("bit_and", bits, terms.index((1 << codes.bits) - 1))
        zero = (
            site.read(2, (column, block))
            if codes.has_zeros
            else terms.literal(codes.usual_zero, FLOAT32)
        )
        step = terms.apply("sub", terms.convert(code, FLOAT32), zero)
        return terms.apply("mul", step, site.read(1, (column, block)))
