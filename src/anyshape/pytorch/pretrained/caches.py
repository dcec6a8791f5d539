"""transformers' own cache objects, with tensors that are views of larger buffers.

A step reads the buffers and returns only new positions, which are appended behind all views. Any
other tensor in a cache, as after a beam's reordering or a `crop`, is copied into a new buffer once.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from anyshape.generation.kv_cache import CacheLayout, KVCache
from anyshape.graph import Array, TensorType
from anyshape.pytorch.capture.holders import contents_of, refill
from anyshape.pytorch.tensors import as_tensor
from anyshape.runtime.dtypes import dtype_named, numpy_dtype

_KINDS = ("keys", "values")
_FIRST_CAPACITY = 256
# Lengths reach a trace as the sizes of an empty tensor, plus this. torch takes no size to be 0.
BIAS = 2


class MisfitError(Exception):
    """The tensors of a cache do not have the shapes that a trace has seen, or grow unusually."""


class Group(NamedTuple):
    """Tensors of one shape that grow together. They are stacked in one buffer."""

    members: tuple[tuple[int, int, str], ...]  # the part of the cache, the layer, and the kind
    heads: int
    depth: int
    dtype: str  # of the model
    stored: str
    grows: bool

    @property
    def is_filled_at_once(self) -> bool:
        """As cross-attention's tensors are, in the first step."""
        return self.grows and self.members[0][0] > 0


def parts_of(cache: Any) -> list[Any]:
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def describe(cache: Any) -> Any:
    """All that a trace depends on besides the lengths, or None if this is no cache that we know."""
    layers = []
    for part in parts_of(cache):
        if type(part) is not DynamicCache or part.offloading:
            return None
        if not {DynamicLayer, DynamicSlidingWindowLayer}.issuperset(map(type, part.layers)):
            return None
        if any(getattr(layer, "record_past", False) for layer in part.layers):
            return None
        windows = [getattr(layer, "sliding_window", None) for layer in part.layers]
        layers.append(None if part.layer_class_to_replicate else tuple(windows))
    updated = getattr(cache, "is_updated", {})
    return tuple(layers), tuple(layer for layer, is_set in updated.items() if is_set)


def groups_of(before: Any, after: Any, step: int, is_narrow: bool) -> list[Group]:
    """Takes a cache before and after a step in eager mode."""
    found: dict[Any, list[tuple[int, int, str]]] = {}
    for number, (old, part) in enumerate(zip(parts_of(before), parts_of(after), strict=True)):
        for index, layer in enumerate(part.layers):
            for kind in _KINDS if layer.keys is not None else ():
                (_, heads, length, depth), dtype = (x := getattr(layer, kind)).shape, x.dtype
                name, total = numpy_dtype(dtype).name, layer.get_seq_length()
                stored = "float16" if is_narrow and name == "float32" else name
                growth = total - old.get_seq_length(index)
                if growth not in (0, total if number else step):
                    raise MisfitError("its cache grows by other lengths than its tokens")
                shared = heads, depth, name, stored, growth > 0
                key = shared, number, length, total, getattr(layer, "sliding_window", None)
                found.setdefault(key, []).append((number, index, kind))
    return [Group(tuple(members), *key[0]) for key, members in found.items()]


def restorer(cache: Any) -> Callable[[], None]:
    """Returns what puts `cache` back as it is now, with the very same parts and layers."""
    parts = [] if cache is None else parts_of(cache)
    holders = [cache, getattr(cache, "is_updated", {})] if parts else []
    holders += [x for part in parts for x in (part, part.layers, *part.layers)]
    saved = [(holder, contents_of(holder)) for holder in holders]

    def restore() -> None:
        for holder, contents in saved:
            refill(holder, contents)

    return restore


def widen(cache: Any) -> None:
    """Readies a cache for a float32 model that runs in PyTorch."""
    for layer in (layer for part in parts_of(cache) for layer in getattr(part, "layers", ())):
        for kind in _KINDS:
            if (x := getattr(layer, kind, None)) is not None and x.dtype == torch.float16:
                setattr(layer, kind, x.float())


def layer_at(parts: Sequence[Any], part: int, index: int) -> Any:
    layers = parts[part].layers
    while len(layers) <= index:
        layers.append(parts[part].layer_class_to_replicate())
    return layers[index]


def positions(group: Group, batch: int, step: int, start: int, length: int, gone: int) -> Array:
    """Tells a trace where a past lies in its buffer, and how many positions came before it."""
    total = BIAS if group.is_filled_at_once else length + step * group.grows
    return np.empty((batch, total, length + BIAS, start + BIAS, gone + BIAS, 0), bool)


class Buffer(NamedTuple):
    """A group's tensors are the positions from `start` on, after `dropped` that are gone."""

    kv: KVCache
    start: int
    dropped: int
    views: Sequence[torch.Tensor]
    arrays: Sequence[Array]  # of the members


_buffers = weakref.WeakKeyDictionary[Any, dict[Any, Buffer]]()


class InPlace:
    """One step on `cache`, which changes only in `append`."""

    def __init__(self, cache: Any, groups: Sequence[Group], batch: int, step: int) -> None:
        self.cache, self._groups, parts = cache, groups, parts_of(cache)
        self._layers = [[layer_at(parts, p, n) for p, n, _ in group.members] for group in groups]
        self._known = _buffers.setdefault(cache, {})
        self._buffers = [
            self._buffer(group, layers, batch, step)
            for group, layers in zip(groups, self._layers, strict=True)
        ]

        self.arrays: list[Array] = []  # the trace's inputs
        for group, (kv, start, dropped, _, arrays) in zip(groups, self._buffers, strict=True):
            if kv.batch != batch or (group.is_filled_at_once and kv.length):
                raise MisfitError
            lengths = positions(group, batch, step, start, kv.length - start, start + dropped)
            self.arrays += [lengths, *arrays]

    def _buffer(self, group: Group, layers: list[Any], batch: int, step: int) -> Buffer:
        held = [
            getattr(layer, member[2]) for layer, member in zip(layers, group.members, strict=True)
        ]
        known = self._known.get(group.members)
        # A sliding window moves back to the start of a buffer once it has left its first place.
        is_near = known and known.start <= max(known.kv.length - known.start, _FIRST_CAPACITY)
        if known and is_near and all(map(operator.is_, held, known.views)):
            return known
        shape = len(held), batch, group.heads, 0, group.depth
        layout = CacheLayout("", TensorType(dtype_named(group.stored), shape), 3)
        length = 0 if held[0] is None or not held[0].numel() else held[0].shape[2]
        kv = KVCache((layout,), length + step + _FIRST_CAPACITY).begun(batch).extended(length)
        if length:
            for array, x in zip(kv.arrays[""], held, strict=True):
                if x.shape != (batch, group.heads, length, group.depth):
                    raise MisfitError
                as_tensor(array[:, :, :length]).copy_(x)
        return Buffer(kv, 0, layers[0].get_seq_length() - length, (), list(kv.arrays[""]))

    def append(self, new: Sequence[Array | None], updated: Mapping[int, bool]) -> None:
        """`new` has the stacked positions of each group that grows."""
        steps = zip(self._groups, self._layers, self._buffers, new, strict=True)
        for group, layers, buffer, parts in steps:
            if parts is not None or not buffer.views:
                self._known[group.members] = self._shown(group, layers, buffer, parts)
        getattr(self.cache, "is_updated", {}).update(updated)

    @staticmethod
    def _shown(group: Group, layers: list[Any], old: Buffer, parts: Array | None) -> Buffer:
        kv = old.kv if parts is None else old.kv.appended({"": parts}, None)
        stack = kv.arrays[""]
        window = getattr(layers[0], "sliding_window", None)
        start = max(kv.length - window + 1, old.start) if window else 0
        views = as_tensor(stack[:, :, :, start : kv.length]).unbind()
        for layer, (_, _, kind), view in zip(layers, group.members, views, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(
                    *[view.new_empty(0, dtype=getattr(torch, group.dtype))] * 2
                )
            setattr(layer, kind, view)
            if window:
                layer.cumulative_length = old.dropped + kv.length
        arrays = old.arrays if stack is old.kv.arrays[""] else list(stack)
        return Buffer(kv, start, old.dropped, views, arrays)
