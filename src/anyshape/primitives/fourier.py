"""Discrete Fourier transforms, not normalised. A last axis holds the parts of complex numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.dims import Facts, Size
from anyshape.graph import Array, TensorType
from anyshape.loops import Buffer, Kernel, Nest, Term
from anyshape.loops.row_kernels import FourierKernel
from anyshape.primitives.base import Primitive, Site, Standalone, numbers


def _transformed(parts: Sequence[Array], period: Size, count: Size, is_inverse: bool) -> Array:
    period, count = numbers([period, count])
    z = np.zeros((*parts[0].shape[:-1], period), np.complex128)
    for own, part in zip((z.real, z.imag), parts, strict=False):
        own[..., : part.shape[-1]] = part
    y = (np.fft.ifft(z, norm="forward") if is_inverse else np.fft.fft(z))[..., :count]
    return np.stack([y.real, y.imag], -1).astype(parts[0].dtype)


@dataclass(frozen=True)
class Fourier(Primitive):
    """The first `count` frequencies of `[..., length, 1 or 2]`, padded with zeros to `period`.

    It has no kernel: the pass `choose-algorithms` replaces it.
    """

    period: Size
    count: Size
    is_inverse: bool

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (z,) = operands
        return TensorType(z.dtype, (*z.shape[:-2], self.count, 2))

    def evaluate(self, *operands: Array) -> Array:
        parts = list(np.moveaxis(operands[0], -1, 0))
        return _transformed(parts, self.period, self.count, self.is_inverse)


@dataclass(frozen=True)
class FastFourier(Standalone):
    """The first `count` frequencies of rows whose length is a product of `row_kernels.RADICES`.

    The operands are the real and the imaginary parts of the rows, and then of the roots of unity.
    """

    count: Size
    is_inverse: bool

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, (*operands[0].shape[:-1], self.count, 2))

    def evaluate(self, *operands: Array) -> Array:
        return _transformed(operands[:2], operands[0].shape[-1], self.count, self.is_inverse)

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        terms, (*outer, length) = site.terms, site.operands[0].shape
        rows, row = terms.domain(outer)
        axes, (place,) = terms.domain([length], rows)

        def nest(name: str, parts: Sequence[Term]) -> Nest:
            buffers = [Buffer(result.dtype, f"{name}_{part}") for part in ("real", "imaginary")]
            pairs = zip(buffers, parts, strict=True)
            return Nest(axes, tuple(terms.store(own, place, part, axes) for own, part in pairs))

        fill = nest("row", [site.read(operand, (*row, place)) for operand in (0, 1)])
        site.next_nest()
        roots = nest("roots", [site.read(operand, (place,)) for operand in (2, 3)])
        return FourierKernel(rows, length, self.count, self.is_inverse, fill, roots, result)
