"""The primitive that dequantizes block-quantized weights."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.dims import Facts, Shape
from anyshape.graph import Array, TensorType
from anyshape.graph.dtypes import INT32, INT64
from anyshape.loops import Term
from anyshape.loops.weight_formats import Quantized
from anyshape.primitives.base import Fusible, Site


@dataclass(frozen=True)
class Dequantize(Fusible):
    """Decodes quantized weights to `[columns, blocks * block]`.

    The operands are uint32 words `[columns, blocks, words]`, then float32 scales and, if the format
    has them, zero points `[columns, blocks]`. A CPU's matmul reads the operands without this node.
    """

    format: Quantized

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        columns, blocks, _ = operands[0].shape
        return TensorType(self.format.decoded, (columns, blocks * self.format.block))

    def evaluate(self, *operands: Array) -> Array:
        return self.format.dequantize(*operands)

    def lower(self, site: Site, index: Shape) -> Term:
        terms, format, (column, k) = site.terms, self.format, index
        block, within = terms.facts.divide(k, format.block)
        word, place = terms.facts.divide(within, format.per_word)
        bits = terms.convert(site.read(0, (column, block, word)), INT64)
        bits = terms.apply("shift_right", bits, terms.index(place * format.bits))
        field = terms.convert(terms.apply("bit_and", bits, terms.index(format.field_mask)), INT32)
        header = (site.read(1 + n, (column, block)) for n in range(format.header_words))
        number: Term = format.decoder(terms, field)
        return format.rescale(terms, number, *header)
