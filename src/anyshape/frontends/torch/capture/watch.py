"""Notices, in each call, that a module or its weights are no longer what was compiled.

After a large model has run, every Python object is out of the cache, and visiting BERT's took a
millisecond. So wherever it can, a watch reads raw words in one gather, whose misses overlap.
"""

from __future__ import annotations

import ctypes
import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from anyshape.graph import Array

_WORD = 8
# The bytes that are compared whole: all of a small model, else the smallest tensors.
_SMALL_MODEL, _SMALL_TENSORS = 128 * 1024, 16 * 1024
_SAMPLES = 16

# These versions of CPython stamp a dict anew with each change (PEP 509), after its length.
_HAS_STAMPS = sys.implementation.name == "cpython" and sys.version_info < (3, 13)
_STAMP_FIELD = object.__basicsize__ + _WORD

_PLAIN = (bool, int, float, str, type(None))
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_version_of = operator.attrgetter("_version")


class _Words:
    """Reads the words that hold some addresses, which the caller keeps valid."""

    def __init__(self, addresses: Array) -> None:
        words = np.unique(addresses // _WORD)
        first, last = (int(words[0]), int(words[-1])) if words.size else (1, 0)
        span = (ctypes.c_int64 * (last + 1 - first)).from_address(first * _WORD)
        self._memory, self._places = np.frombuffer(memoryview(span), np.int64), words - first

    def read(self) -> bytes:
        words: Array = self._memory.take(self._places)
        return words.tobytes()


class WeightWatch:
    """torch counts the writes to a tensor, except those through `.data` or NumPy.

    For these, elements themselves are compared.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = list({id(x): x for x in tensors}.values())
        self._counted = [x for x in self._tensors if not x.is_inference()]
        self._marks = self._current_marks()
        sampled = sorted((x for x in self._tensors if x.is_cpu), key=lambda x: x.nbytes)
        self._storages = [x.untyped_storage() for x in sampled]  # so no address is used again
        ends = np.cumsum([0, *(x.nbytes for x in sampled)])
        budget = _SMALL_MODEL if ends[-1] <= _SMALL_MODEL else _SMALL_TENSORS
        parts = [_addresses(x, end <= budget) for x, end in zip(sampled, ends[1:], strict=True)]
        self._words = _Words(np.concatenate([np.zeros(0, np.int64), *parts]))
        self._contents = self._words.read()

    def _current_marks(self) -> list[int]:
        return [*map(torch.Tensor.data_ptr, self._tensors), *map(_version_of, self._counted)]

    def has_changed(self) -> bool:
        # The memory is read only once its addresses are known to stand.
        return self._current_marks() != self._marks or self._words.read() != self._contents


def _addresses(x: torch.Tensor, is_whole: bool) -> Array:
    count = x.numel()
    elements = np.linspace(0, count - 1, count if is_whole else min(count, _SAMPLES))
    rest, offsets = elements.round().astype(np.int64), np.zeros(elements.size, np.int64)
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        rest, place = np.divmod(rest, size)
        offsets += place * stride
    return x.data_ptr() + offsets * x.element_size()


class EntryWatch:
    """Notices entries of dicts that are replaced, added or removed."""

    def __init__(self, tables: Iterable[Mapping[Any, Any]]) -> None:
        self._tables = list(tables)
        self._entries = self._current()
        are_stamped = _HAS_STAMPS and all(isinstance(table, dict) for table in self._tables)
        addresses = np.array(list(map(id, self._tables)), np.int64) + _STAMP_FIELD
        self._words = _Words(addresses) if are_stamped else None
        self._stamps = b""

    def _current(self) -> list[Any]:
        """Each length, and then the keys and the values."""
        return [x for table in self._tables for x in (len(table), *table, *table.values())]

    def has_changed(self) -> bool:
        stamps = self._words.read() if self._words else None
        if stamps == self._stamps:
            return False
        entries = self._current()
        is_same = len(entries) == len(self._entries) and all(
            new is old or (type(new) is type(old) and type(new) in _PLAIN and new == old)
            for new, old in zip(entries, self._entries, strict=True)
        )
        if is_same and stamps:
            self._stamps = stamps
        return not is_same


def watch_module(module: torch.nn.Module) -> EntryWatch:
    """Its parameters, buffers, submodules, hooks and attributes, `training` among them."""
    owners = list(map(vars, module.modules()))
    return EntryWatch([*owners, *(owner[name] for owner in owners for name in _TABLES)])
