"""Notices changes to tensors, also those that torch does not count: through `.data` or NumPy."""

from __future__ import annotations

import ctypes
import itertools
import operator
from collections.abc import Iterable

import numpy as np
import torch

from anyshape.graph import Array
from anyshape.pytorch.watch.pages import PageWatch
from anyshape.pytorch.watch.words import FIELDS, WORD, Words, word_at, words_from

# Where pages cannot be watched, a tensor up to this size is compared whole, and a larger one in a
# word for each so many bytes.
_STRETCH, _LEAST_SAMPLES = 64 * 1024, 16
# After its header, a c10::TensorImpl has its storage, sizes, strides and offset in so many words.
_TENSOR_WORDS, _INLINE_AXES = 19, 5

_version_of = operator.attrgetter("_version")


class WeightWatch:
    """The system watches a tensor's whole pages, and the bytes at its two ends are compared."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = list({id(x): x for x in tensors}.values())
        self._storages = [x.untyped_storage() for x in self._tensors]  # so no address is used again
        self._laid_out = [x for x in self._tensors if not (x.is_neg() or x.is_conj())]
        self._layouts = [x.detach() for x in self._laid_out]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        self._words = self._current_words()
        readable = [x for x in self._tensors if x.is_cpu and x.numel()]
        extents = list(map(_extent, readable))
        self._pages = PageWatch(extents)
        self._parts: list[memoryview] = []
        self._samples: list[Array] = []
        doubtful = [x for x in self._tensors if not x.is_cpu]
        for x, (start, end), covered in zip(readable, extents, self._pages.covered, strict=True):
            # Another process writes to shared memory through pages of its own.
            is_shared = x.untyped_storage().is_shared()
            if end - start <= _STRETCH and (is_shared or not covered):
                self._parts.append(_memory(start, end))
                continue
            if covered:
                self._parts += filter(len, [_memory(start, covered[0]), _memory(covered[1], end)])
            if is_shared or not covered:
                self._samples.append(_samples_of(_memory(start, end)))
                doubtful.append(x)
        self._counted = [x for x in doubtful if not x.is_inference()]
        self._contents = list(map(bytes, self._parts))
        self._hints = self._current_hints()

    def _current_hints(self) -> list[object]:
        return [*map(_version_of, self._counted), *map(np.ndarray.tobytes, self._samples)]

    def _current_words(self) -> Words | None:
        """Snapshots the pointers to each tensor's C++ object and memory, then that object."""
        pointers: list[int] = []
        for x, storage in zip(self._tensors, self._storages, strict=True):
            own, shared = words_from(id(x) + FIELDS, 2), words_from(storage._cdata + 2 * WORD, 4)
            is_as_known = x._cdata in map(word_at, own) and storage.data_ptr() in map(
                word_at, shared
            )
            if not is_as_known or x.ndim > _INLINE_AXES:
                return None
            pointers += [*own, *shared]
        objects = (words_from(x._cdata + 2 * WORD, _TENSOR_WORDS) for x in self._tensors)
        return Words(pointers, itertools.chain.from_iterable(objects))

    def _has_moved(self) -> bool:
        if self._words and self._words.are_unchanged():
            return False
        if list(map(torch.Tensor.data_ptr, self._tensors)) != self._addresses:
            return True
        if not all(map(torch.Tensor.is_set_to, self._laid_out, self._layouts)):
            return True
        self._words = self._words and self._current_words()
        return False

    def has_changed(self) -> bool:
        # The memory is read only once its addresses are known to stand.
        return (
            self._has_moved()
            or not all(map(bytes.startswith, self._contents, self._parts))
            or self._pages.has_changed()
            or bool(self._hints and self._current_hints() != self._hints)
        )


def _extent(x: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _memory(start: int, end: int) -> memoryview:
    return memoryview((ctypes.c_char * (end - start)).from_address(start))


def _samples_of(memory: memoryview) -> Array:
    words = np.frombuffer(memory, np.int64, len(memory) // WORD)
    # An odd step, or every sample of a matrix might come from one column.
    return words[:: min(len(words) // _LEAST_SAMPLES, _STRETCH // WORD) - 1 | 1]
