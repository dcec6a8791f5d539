"""The host allocator: aligned blocks, and a free list of the outputs that callers have dropped."""

from __future__ import annotations

import mmap
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from anyshape.runtime.abi import ALIGNMENT
from anyshape.runtime.image import Array
from anyshape.runtime.system.available_memory import require_room
from anyshape.runtime.system.pages import drop_pages, map_private

_HUGE_PAGE = 2 << 20
_RECYCLED_PER_OUTPUT = 8
_LARGEST_ROUNDED = 256 << 20


class Block(NamedTuple):
    address: int
    array: Array  # of bytes


def allocate(size: int) -> Block:
    """Large blocks come straight from the system, so dropping one gives the memory back."""
    if size < _HUGE_PAGE:
        raw, alignment = np.empty(size + ALIGNMENT, np.uint8), ALIGNMENT
    else:
        require_room(size)
        try:
            region = map_private(size + 2 * _HUGE_PAGE)
        except (OSError, OverflowError):
            raise MemoryError(f"cannot allocate {size:,} bytes") from None
        raw, alignment = np.frombuffer(region, np.uint8), _HUGE_PAGE
    start = -raw.ctypes.data % alignment
    return Block(raw.ctypes.data + start, raw[start : start + size])


def capacity_for(size: int, is_output: bool) -> int:
    """Rounds `size` up, so that a growing sequence rarely needs fresh pages.

    Outputs come in powers of two, since one that is dropped should fit the next shape.
    """
    if not is_output:
        return size + size // 8
    return size if size > _LARGEST_ROUNDED else 1 << (size - 1).bit_length()


def aligned_copy(array: Array) -> Block:
    block = allocate(array.nbytes)
    np.ndarray(array.shape, array.dtype, block.array)[...] = array
    return block


class MappedPages:
    """The read-only file mappings behind some arrays. Their pages can always be read again."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._mappings: set[mmap.mmap] = set()
        for array in arrays:
            owner: Any = array
            while isinstance(owner, np.ndarray | memoryview):
                owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
            if isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
                self._mappings.add(owner)

    def drop(self) -> None:
        for mapping in self._mappings:
            drop_pages(mapping)


class Recycler:
    """Keeps a few dropped outputs, since fresh pages cost several times more than filling them."""

    def __init__(self, outputs: int) -> None:
        self._dropped: deque[Block] = deque(maxlen=_RECYCLED_PER_OUTPUT * max(outputs, 1))
        self._taking = threading.Lock()

    def take(self, size: int) -> Block | None:
        """Returns a free block of `size` to `2 * size` bytes, or None.

        A result pins its whole block.
        """
        # The lock is never waited for, so it does no harm if a fork leaves it locked.
        if self._taking.acquire(blocking=False):
            try:
                for _ in range(len(self._dropped)):
                    block = self._dropped.popleft()
                    if size <= block.array.size <= 2 * size:
                        return block
                    self._dropped.append(block)
            finally:
                self._taking.release()
        return None

    def lend(self, block: Block) -> Array:
        """Returns the bytes of `block`, which is recycled when the last view of them is gone."""
        return np.asarray(_Loan(block, weakref.ref(self._dropped)))


class _Loan:
    __slots__ = ("__array_interface__", "_block", "_dropped")

    def __init__(self, block: Block, dropped: weakref.ref[deque[Block]]) -> None:
        self._block, self._dropped = block, dropped
        self.__array_interface__: dict[str, Any] = {
            "data": (block.address, False),
            "shape": block.array.shape,
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        if (dropped := self._dropped()) is not None:
            dropped.appendleft(self._block)  # first in line, while it is still in the cache
