"""A fast path for change detection: compares the raw words of objects instead of visiting them.

After a large model has run, every object is out of the cache, and visiting BERT's took a
millisecond. One gather reads them all, and its misses overlap.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

import numpy as np

WORD = 8
# Where the fields of an object start, after CPython's own.
FIELDS = object.__basicsize__


def word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def words_from(address: int, count: int) -> range:
    return range(address, address + count * WORD, WORD)


class Words:
    """A snapshot of words in memory.

    Each stage of addresses need be valid only while those before it are unchanged.
    """

    def __init__(self, *stages: Iterable[int]) -> None:
        self._stages = []
        for addresses in filter(None, map(sorted, stages)):
            first, count = addresses[0], (addresses[-1] - addresses[0]) // WORD + 1
            span = (ctypes.c_int64 * count).from_address(first)
            gather = np.frombuffer(memoryview(span), np.int64).take
            places = (np.array(addresses, np.intp) - first) // WORD
            self._stages.append((gather, places, gather(places).tobytes()))

    def are_unchanged(self) -> bool:
        for gather, places, contents in self._stages:
            if gather(places).tobytes() != contents:
                return False
        return True
