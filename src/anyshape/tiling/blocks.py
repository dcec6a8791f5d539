"""Block sizes for Triton kernels on a device. All sides are powers of two."""

from __future__ import annotations

from typing import NamedTuple

from anyshape.loops import Load, Nest, Store, Term
from anyshape.loops.access import is_contiguous
from anyshape.loops.terms import Broadcast, Literal, walk
from anyshape.target import Device

SMALLEST_SIDE = 16  # of a block that the matrix units multiply
VECTOR_BYTES = 16  # of a GPU thread's widest access
_LINE_BYTES = 32


def fitting_elements(room: int, element_bytes: int) -> int:
    """The most elements in a block that fits `room` bytes of an NPU's buffer, and at least 64."""
    return 1 << max(room // element_bytes, 64).bit_length() - 1


class NestBlocks(NamedTuple):
    elements: int  # how many a program takes at a time
    longest_row: int  # the longest that a program can hold whole


def nest_blocks(device: Device, nest: Nest) -> NestBlocks:
    if device.is_gpu:
        return NestBlocks(1024, 8192)  # eight elements to a thread: one 16-byte access of halves
    # An NPU holds every term of a block in its buffer, twice while transfers overlap.
    terms = [t for t in walk(nest.stores) if t.axes and not isinstance(t, Broadcast | Literal)]
    element_bytes = 2 * sum(_buffer_bytes(term, nest) for term in terms)
    elements = fitting_elements(device.buffer_bytes, max(element_bytes, 8))
    return NestBlocks(elements, elements)


def _buffer_bytes(term: Term, nest: Nest) -> int:
    """The buffer bytes per element of `term`. A masked or strided access takes a whole line."""
    if isinstance(term, Load | Store):
        looped = [axis for axis in term.axes if axis not in nest.axes[:-1]]
        if term.when or not all(is_contiguous(term.offset, axis) for axis in looped):
            return _LINE_BYTES
    return max(term.dtype.itemsize, 4)


class MatmulBlock(NamedTuple):
    rows: int
    columns: int
    inner: int
    warps: int
    stages: int  # blocks of the operands that are in flight
    fewest_programs: int = 0  # below that, a smaller block does better


def matmul_blocks(device: Device, element_bytes: int, is_aligned: bool = True) -> list[MatmulBlock]:
    """The candidate blocks, from large to small.

    Two programs fit a core, so the epilogue of one overlaps the loop of the other.
    """
    most_cores = device.cores * 3 // 4
    if not device.is_gpu:
        return [MatmulBlock(32, 32, 16, 4, 1)]
    if element_bytes == 1 and is_aligned:  # as many bytes as of 16-bit floats
        return [block._replace(inner=2 * block.inner) for block in matmul_blocks(device, 2)]
    if element_bytes <= 2 and not is_aligned:  # each element then has an address in registers
        return [MatmulBlock(64, 64, 32, 4, 2, most_cores // 2), MatmulBlock(32, 32, 32, 4, 2)]
    if element_bytes == 2:
        return [
            MatmulBlock(128, 128, 64, 4, 3, most_cores),
            MatmulBlock(64, 64, 64, 4, 5, most_cores // 2),
            MatmulBlock(32, 32, 128, 4, 4),
        ]
    if element_bytes == 4:
        return [MatmulBlock(64, 64, 16, 4, 3, most_cores), MatmulBlock(16, 32, 32, 4, 3)]
    return [MatmulBlock(32, 32, 16, 4, 2)]


class AttentionBlock(NamedTuple):
    rows: int
    keys: int
    width: int  # of a head; a wider one goes in pieces
    warps: int
    stages: int
    registers: int | None = None


def attention_block(device: Device, element_bytes: int, widest_head: float) -> AttentionBlock:
    if not device.is_gpu:
        return AttentionBlock(32, 32, 64, 4, 1)
    if element_bytes > 2:
        return AttentionBlock(32, 32, 64 if widest_head > 128 else 128, 4, 2)
    if widest_head > 128:
        return AttentionBlock(64, 32, 256 if widest_head <= 256 else 128, 8, 2)
    if widest_head > 64:
        return AttentionBlock(64, 64, 128, 4, 2)
    return AttentionBlock(64, 64, 64, 4, 3, 168)  # three programs to a core
