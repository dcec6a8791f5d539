"""Notices, in each call, that a module or its weights are no longer what was compiled."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

_WORD = 8
# Contents are compared whole for a tensor up to this size, or for all tensors up to the next.
_SMALL_TENSOR, _SMALL_MODEL = 4 * 1024, 128 * 1024
_SAMPLES = 32

_PLAIN = (bool, int, float, str, type(None))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_version_of = operator.attrgetter("_version")


class WeightWatch:
    """torch counts writes to a tensor, except those through `.data` or NumPy.

    For these, words of the memory itself are compared, all in one gather.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        dense = (x for x in tensors if x.layout == torch.strided)
        self._tensors = list({id(x): x for x in dense}.values())
        self._counted = [x for x in self._tensors if not x.is_inference()]
        self._marks = self._current_marks()
        sampled = [x for x in self._tensors if x.is_cpu and x.numel()]
        self._storages = [x.untyped_storage() for x in sampled]  # so no address is used again
        is_small = sum(x.nbytes for x in sampled) <= _SMALL_MODEL
        words = np.concatenate([_words_of(x, is_small) for x in sampled] or [[0]])
        first, span = int(words.min()), int(np.ptp(words)) + 1
        self._places = (words - first)[: len(words) if sampled else 0]
        self._memory = np.frombuffer(
            (ctypes.c_int64 * span).from_address(first * _WORD or _WORD), np.int64
        )
        self._contents = self._memory.take(self._places).tobytes()

    def _current_marks(self) -> list[int]:
        return [*map(torch.Tensor.data_ptr, self._tensors), *map(_version_of, self._counted)]

    def has_changed(self) -> bool:
        # The memory is read only once its addresses are known to stand.
        return (
            self._current_marks() != self._marks
            or self._memory.take(self._places).tobytes() != self._contents
        )


def _words_of(x: torch.Tensor, is_whole: bool) -> np.ndarray[Any, Any]:
    """Addresses, in words."""
    count, size = x.numel(), x.element_size()
    if not is_whole and x.nbytes > _SMALL_TENSOR:
        elements = np.linspace(0, count - 1, _SAMPLES).astype(np.int64)
    else:
        elements = np.arange(count)
    index = np.unravel_index(elements, x.shape) if x.ndim else ()
    offsets = sum((i * stride for i, stride in zip(index, x.stride(), strict=True)), elements * 0)
    return np.unique((x.data_ptr() + offsets * size) // _WORD)


class EntryWatch:
    """Notices entries of dicts that are replaced, added or removed."""

    def __init__(self, tables: Iterable[tuple[Mapping[Any, Any], Iterable[Any]]]) -> None:
        listed = [(table, list(keys)) for table, keys in tables]
        self._tables = [table for table, _ in listed]
        self._lengths = list(map(len, self._tables))
        self._owners = [table for table, keys in listed for _ in keys]
        self._keys = [key for _, keys in listed for key in keys]
        self.values = list(self._current())

    def _current(self) -> Iterator[Any]:
        return map(operator.getitem, self._owners, self._keys)

    def has_changed(self) -> bool:
        if list(map(len, self._tables)) != self._lengths:
            return True
        try:
            return not all(map(operator.is_, self._current(), self.values)) and not all(
                new is old or (type(new) is type(old) and type(new) in _PLAIN and new == old)
                for new, old in zip(self._current(), self.values, strict=True)
            )
        except KeyError:
            return True


def watch_module(module: torch.nn.Module) -> EntryWatch:
    """Its parameters, buffers, submodules, hooks and attributes, `training` among them."""
    machinery = set(vars(torch.nn.Module())) - {"training"}
    tables: list[tuple[Mapping[Any, Any], Iterable[Any]]] = []
    for part in module.modules():
        own = vars(part)
        tables.append((own, [name for name in own if name not in machinery]))
        tables += [(own[name], own[name]) for name in _HOOKS]
        tables += [(t, t) for t in (part._parameters, part._buffers, part._modules) if t]
    return EntryWatch(tables)
