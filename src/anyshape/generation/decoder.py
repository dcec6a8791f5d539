"""Autoregressive decoding, step by step, with an in-place KV cache."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from anyshape.api.model import Model, Stats
from anyshape.api.variants import TensorInfo, tensor_info
from anyshape.compiler import Options
from anyshape.errors import InputError
from anyshape.frontends.source import ShapesOption
from anyshape.generation.kv_cache import CacheLayout, KVCache
from anyshape.generation.source import DecoderSource
from anyshape.graph import Array, TensorType
from anyshape.passes.kv_cache import POSITIONS
from anyshape.runtime.arguments import as_input
from anyshape.runtime.system import forks
from anyshape.runtime.system.cores import thread_count

_MASK, _POSITION_IDS = "attention_mask", "position_ids"
_FIRST_CAPACITY = 256
_EVERY_POSITION = 2**31


class Decoder:
    """An ONNX decoder, compiled once. Any number of decodings may run at once.

    `constants` fixes inputs that choose a mode, such as `{"use_cache_branch": [True]}`.
    """

    @forks.held_off()
    def __init__(
        self,
        source: Any,
        *,
        precision: str = "full",
        threads: int | None = None,
        shapes: ShapesOption | None = None,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        options = Options.of(None, False, precision=precision)
        rewritten = DecoderSource(source, shapes, constants or {}, precision != "full")
        types, caches = rewritten.types, rewritten.caches
        stored = rewritten.signature()
        self._layouts = tuple(
            CacheLayout(name, TensorType(stored[name].dtype, types[name].shape), axis)
            for name, _, axis, _ in caches
        )
        self._cache_outputs = {cache.input: cache.output for cache in caches}
        self._inputs = {
            name: tensor_info(name, each.dtype, each.shape)
            for name, each in types.items()
            if name not in self._cache_outputs
        }
        self._model = Model(rewritten, "cpu", thread_count(threads), options)

    @property
    def inputs(self) -> list[TensorInfo]:
        """The inputs that a step takes. It can fill in `attention_mask` and `position_ids`."""
        return list(self._inputs.values())

    @property
    def cache_names(self) -> list[str]:
        """The names of the model's inputs that form the KV cache, which a decoding keeps."""
        return list(self._cache_outputs)

    @property
    def stats(self) -> Stats:
        return self._model.stats

    def start(self, capacity: int = _FIRST_CAPACITY) -> Decoding:
        """Starts an empty decoding.

        Beyond `capacity` positions, its KV cache moves to one twice as large.
        """
        return Decoding(self, capacity)

    def _feed(self, arrays: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Array]:
        inputs = self._inputs
        if len(arrays) == 1 and isinstance(whole := arrays[0], Mapping):
            arrays, named = (), {**whole, **named}
        given = {**dict(zip(inputs, arrays, strict=False)), **named}
        if len(given) != len(arrays) + len(named) or not given or given.keys() - inputs.keys():
            raise InputError(
                f"a step takes each of {list(inputs)} at most once, "
                f"not {len(arrays)} inputs by position and {list(named)}"
            )
        return {
            name: as_input(name, given[name], dtype, shape)
            for name, dtype, shape in inputs.values()
            if name in given
        }

    def _step(
        self, kv_cache: KVCache, feed: dict[str, Array], returned: int
    ) -> tuple[dict[str, Array], KVCache]:
        tokens = [x for name, x in feed.items() if name != _MASK and x.ndim > 1]
        if not tokens:
            raise InputError("a step needs an input of the shape [batch, new positions, ...]")
        (batch, count), past = tokens[0].shape[:2], kv_cache.length
        if not past:
            kv_cache = kv_cache.begun(batch)
        elif batch != kv_cache.batch:
            raise InputError(
                f"the cache holds {kv_cache.batch} sequences, but this step has {batch}"
            )
        mask = None
        if self._can_fill_in(_MASK):
            new = feed.get(_MASK, np.ones((batch, count), self._inputs[_MASK].dtype))
            feed[_MASK] = mask = _whole_mask(new, kv_cache, count)
        if self._can_fill_in(_POSITION_IDS) and _POSITION_IDS not in feed:  # as transformers does
            seen = np.ones((batch, past + count), bool) if mask is None else mask != 0
            places = np.maximum(seen.cumsum(1)[:, past:] - 1, 0)
            feed[_POSITION_IDS] = places.astype(self._inputs[_POSITION_IDS].dtype)
        positions = np.empty((past, returned, 0), bool)
        outputs = self._model({POSITIONS: positions, **feed, **kv_cache.arrays})
        parts = {name: outputs.pop(output) for name, output in self._cache_outputs.items()}
        return outputs, kv_cache.appended(parts, mask)

    def _can_fill_in(self, name: str) -> bool:
        return name in self._inputs and len(self._inputs[name].shape) == 2


class Decoding:
    """One batch of sequences and their KV cache. A step that fails leaves it as it was."""

    def __init__(self, decoder: Decoder, capacity: int) -> None:
        self._decoder = decoder
        self._kv_cache = KVCache(decoder._layouts, _count("capacity", capacity, 1))
        self._changing = threading.Lock()

    @property
    def length(self) -> int:
        """The number of positions in the cache."""
        return self._kv_cache.length

    def step(self, /, *arrays: Any, last: int | None = None, **named: Any) -> dict[str, Array]:
        """Runs the model on new positions, and returns all outputs but the caches.

        With `last`, only that many of the new positions are computed to the end and returned.
        """
        returned = (
            _EVERY_POSITION if last is None else min(_count("last", last, 0), _EVERY_POSITION)
        )
        feed = self._decoder._feed(arrays, named)
        with self._changing:
            outputs, self._kv_cache = self._decoder._step(self._kv_cache, feed, returned)
        return outputs

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` positions."""
        with self._changing:
            self._kv_cache = self._kv_cache.rewound(_count("length", length, 0))

    def select(self, rows: Any) -> None:
        """Keeps these sequences of the batch, in this order and with repeats. It copies them."""
        picks = as_input("rows", rows, np.dtype(np.int64), ("count",))
        with self._changing:
            self._kv_cache = self._kv_cache.selected(picks)


def _whole_mask(mask: Array, kv_cache: KVCache, count: int) -> Array:
    """Returns a new mask that covers the cached positions and `count` more."""
    batch, past = kv_cache.batch, kv_cache.length
    if mask.shape == (batch, past + count):
        return mask.copy()
    if mask.shape != (batch, count):
        raise InputError(
            f"{_MASK} must cover the new positions, {[batch, count]}, or all of them, "
            f"{[batch, past + count]}, but has shape {list(mask.shape)}"
        )
    assert kv_cache.mask is not None
    return np.concatenate([kv_cache.mask[:, :past], mask], 1)


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or not least <= value <= sys.maxsize:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)
