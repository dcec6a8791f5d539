"""Decoding step by step, with the key-value cache kept in place."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from anyshape.api.entry import thread_count
from anyshape.api.model import Model, Stats
from anyshape.api.variants import Options, TensorInfo, Variant, convert, tensor_info
from anyshape.errors import Error, InputError, ModelError
from anyshape.frontends.onnx import OnnxSource
from anyshape.frontends.source import Archive, NeedsValuesError, ShapesOption
from anyshape.graph import Array, Module, TensorType
from anyshape.passes import caches
from anyshape.runtime import forks
from anyshape.runtime.arguments import as_input

_MASK, _POSITION_IDS = "attention_mask", "position_ids"
_FIRST_CAPACITY = 256
_EVERY_POSITION = 2**31


class _InPlaceSource:
    """`frontends.source.Source` for a decoder whose caches have been rewritten."""

    optional_inputs: frozenset[str] = frozenset()

    def __init__(
        self, given: Any, shapes: ShapesOption | None, constants: Mapping[str, Any]
    ) -> None:
        self._onnx, self._options = OnnxSource(given), Options(shapes)
        self._onnx.caches_only_grow = True
        self.output_names = self._onnx.output_names
        types = self._onnx.signature(shapes)
        if unknown := sorted(constants.keys() - types.keys()):
            raise InputError(f"constants names {unknown[0]!r}, which is no input of the model")
        self._constants = {
            name: as_input(name, value, types[name].dtype, types[name].shape)
            for name, value in constants.items()
        }
        pinned = tuple((name, x.shape, x.tobytes()) for name, x in self._constants.items())
        try:
            module = convert(self._onnx, self._options, Variant(pinned=pinned))
        except NeedsValuesError as error:
            raise ModelError(f"{error}: give {list(error.names)} as constants") from None
        self._unused: Module | None = module
        self.types = dict(zip(module.input_names, module.input_types, strict=True))
        self.caches = caches.find_caches(module)
        if not self.caches:
            switches = [name for name, each in self.types.items() if each.dtype == bool]
            raise ModelError(
                "the model has no key-value cache: no output is an input with new positions "
                "appended"
                + (f". If {switches[0]!r} turns it on, give that in constants" if switches else "")
            )

    def signature(self, shapes: ShapesOption | None = None) -> dict[str, TensorType]:
        return caches.input_types(self.types, self.caches)

    def to_module(
        self,
        *,
        shapes: ShapesOption | None = None,
        general: bool = False,
        overridden: Set[str] = frozenset(),
        pinned: Mapping[str, Array] | None = None,
    ) -> Module:
        module, self._unused = self._unused, None
        if module is None or general:
            module = self._onnx.to_module(
                shapes=self._options.shapes, general=general, pinned=self._constants
            )
        if caches.find_caches(module) != self.caches:
            raise InputError("with these sizes, the model does not simply append to its cache")
        return caches.with_caches_in_place(module, self.caches)

    def archive(self) -> Archive:
        raise Error("a decoder cannot be saved")


class Decoder:
    """An ONNX decoder, compiled once. Any number of decodings may run at once.

    `constants` fixes inputs that choose a mode, such as `{"use_cache_branch": [True]}`.
    """

    @forks.held_off()
    def __init__(
        self,
        source: Any,
        *,
        threads: int | None = None,
        shapes: ShapesOption | None = None,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        rewritten = _InPlaceSource(source, shapes, constants or {})
        self._model = Model(rewritten, "cpu", thread_count(threads), None, False)
        self._caches = rewritten.caches
        self._declared = {
            name: tensor_info(name, each.dtype, each.shape)
            for name, each in rewritten.types.items()
        }
        self._batch_axes = {
            cache.input: _batch_axis(self._declared[cache.input], cache.axis)
            for cache in self._caches
        }
        cached = {cache.input for cache in self._caches}
        self._inputs = {name: info for name, info in self._declared.items() if name not in cached}

    @property
    def inputs(self) -> list[TensorInfo]:
        """Those that a step takes. It can fill in `attention_mask` and `position_ids`."""
        return list(self._inputs.values())

    @property
    def cache_names(self) -> list[str]:
        """The inputs that a decoding keeps."""
        return [cache.input for cache in self._caches]

    @property
    def stats(self) -> Stats:
        return self._model.stats

    def start(self, capacity: int = _FIRST_CAPACITY) -> Decoding:
        """An empty decoding. Beyond `capacity` positions, its cache moves to one twice as large."""
        return Decoding(self, _count("capacity", capacity, 1))


class Decoding:
    """One batch of sequences and their cache. A step that fails leaves it as it was."""

    def __init__(self, decoder: Decoder, capacity: int) -> None:
        self._decoder, self._capacity, self._length = decoder, capacity, 0
        self._batch = 0
        self._memory: dict[str, Array] = {}
        self._mask: Array | None = None
        self._changing = threading.Lock()

    @property
    def length(self) -> int:
        """The number of positions in the cache."""
        return self._length

    def step(self, /, *arrays: Any, last: int | None = None, **named: Any) -> dict[str, Array]:
        """Runs the model on new positions, and returns all outputs but the caches.

        With `last`, only that many of the new positions are computed to the end and returned.
        """
        returned = (
            _EVERY_POSITION if last is None else min(_count("last", last, 0), _EVERY_POSITION)
        )
        feed = self._feed(arrays, named)
        with self._changing:
            batch = self._complete(feed)
            memory = self._memory if self._length else self._empty_memory(batch)
            positions = np.empty((self._length, returned, 0), bool)
            outputs = self._decoder._model({caches.POSITIONS: positions, **feed, **memory})
            parts = [outputs.pop(cache.output) for cache in self._decoder._caches]
            memory, length = self._appended(memory, parts)
            mask = feed[_MASK].copy() if self._keeps(_MASK) else None
            # All at once, or an interrupt could part them.
            self._memory, self._length, self._batch, self._mask = memory, length, batch, mask
        return outputs

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` positions."""
        with self._changing:
            if _count("length", length, 0) > self._length:
                raise InputError(f"cannot rewind to {length}: the length is {self._length}")
            self._length = int(length)

    def select(self, rows: Any) -> None:
        """Keeps these sequences of the batch, in this order and with repeats. It copies them."""
        picks = as_input("rows", rows, np.dtype(np.int64), ("count",))
        with self._changing:
            batch = self._batch if self._length else 0
            if ((picks < 0) | (picks >= batch)).any():
                raise InputError(f"rows must be within the batch of {batch}, not {picks.tolist()}")
            self._memory, self._batch = self._moved(self._memory, self._capacity, picks), len(picks)
            self._mask = None if self._mask is None else self._mask[picks]

    def _keeps(self, name: str) -> bool:
        return name in self._decoder._inputs and len(self._decoder._inputs[name].shape) == 2

    def _feed(self, arrays: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Array]:
        inputs = self._decoder._inputs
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

    def _complete(self, feed: dict[str, Array]) -> int:
        """Fills in the mask and the positions as transformers does, and returns the batch size."""
        tokens = [x for name, x in feed.items() if name != _MASK and x.ndim > 1]
        if not tokens:
            raise InputError("a step needs an input of the shape [batch, new positions, ...]")
        batch, count = len(tokens[0]), np.size(tokens[0], 1)
        past, inputs = self._length, self._decoder._inputs
        if past and batch != self._batch:
            raise InputError(f"the cache holds {self._batch} sequences, but this step has {batch}")
        if self._keeps(_MASK):
            mask = feed.get(_MASK, np.ones((batch, count), inputs[_MASK].dtype))
            if mask.shape not in ((batch, count), (batch, past + count)):
                raise InputError(
                    f"{_MASK} must cover the new positions, {[batch, count]}, or all of them, "
                    f"{[batch, past + count]}, but has shape {list(mask.shape)}"
                )
            if past and self._mask is not None and mask.shape[1] == count:
                mask = np.concatenate([self._mask[:, :past], mask], 1)
            feed[_MASK] = mask
        if self._keeps(_POSITION_IDS) and _POSITION_IDS not in feed:
            seen = feed[_MASK] != 0 if self._keeps(_MASK) else np.ones((batch, past + count), bool)
            places = np.maximum(seen.cumsum(1)[:, past:] - 1, 0)
            feed[_POSITION_IDS] = places.astype(inputs[_POSITION_IDS].dtype)
        return batch

    def _empty_memory(self, batch: int) -> dict[str, Array]:
        memory = {}
        for name, _, axis in self._decoder._caches:
            _, dtype, shape = self._decoder._declared[name]
            sizes = [
                0 if n == axis else size if isinstance(size, int) else batch
                for n, size in enumerate(shape)
            ]
            memory[name] = np.empty(sizes, dtype)
        return memory

    def _appended(
        self, memory: dict[str, Array], parts: list[Array]
    ) -> tuple[dict[str, Array], int]:
        every = self._decoder._caches
        counts = {part.shape[cache.axis] for cache, part in zip(every, parts, strict=True)}
        if len(counts) > 1:
            raise ModelError(f"the model's caches grow by different amounts: {sorted(counts)}")
        end = self._length + counts.pop()
        if end > memory[every[0].input].shape[every[0].axis]:
            capacity = self._capacity if end <= self._capacity else max(end, 2 * self._capacity)
            memory, self._capacity = self._moved(memory, capacity), capacity
        for (name, _, axis), part in zip(every, parts, strict=True):
            memory[name][_along(axis, self._length, end)] = part
        return memory, end

    def _moved(
        self, memory: dict[str, Array], capacity: int, rows: Array | None = None
    ) -> dict[str, Array]:
        moved = {}
        for name, _, axis in self._decoder._caches if memory else ():
            filled = memory[name][_along(axis, 0, self._length)]
            filled = filled if rows is None else filled.take(rows, self._decoder._batch_axes[name])
            shape = (*filled.shape[:axis], capacity, *filled.shape[axis + 1 :])
            try:
                moved[name] = np.empty(shape, filled.dtype)
            except (MemoryError, ValueError):
                raise InputError(f"a cache of {capacity:,} positions cannot be allocated") from None
            moved[name][_along(axis, 0, self._length)] = filled
        return moved


def _batch_axis(cache: TensorInfo, positions: int) -> int:
    free = [n for n, size in enumerate(cache.shape) if n != positions and not isinstance(size, int)]
    if len(free) > 1:
        raise ModelError(
            f"the cache {cache.name!r} has the shape {list(cache.shape)}: fix with shapes= "
            "every size but the batch and the positions"
        )
    return free[0] if free else 0


def _along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or not least <= value <= sys.maxsize:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)
