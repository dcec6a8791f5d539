"""The KV cache of a decoding: preallocated arrays of keys and values, and the attention mask."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from anyshape.errors import InputError, ModelError
from anyshape.graph import Array, TensorType


@dataclass(frozen=True)
class CacheLayout:
    name: str
    type: TensorType
    axis: int  # the sequence axis

    def __post_init__(self) -> None:
        if len(self._dynamic_axes) > 1:
            raise ModelError(
                f"the cache {self.name!r} is {self.type}: fix with shapes= "
                "every size but the batch and the positions"
            )

    @property
    def _dynamic_axes(self) -> list[int]:
        sizes = enumerate(self.type.shape)
        return [n for n, size in sizes if n != self.axis and not isinstance(size, int)]

    def empty(self, batch: int) -> Array:
        sizes = [size if isinstance(size, int) else batch for size in self.type.shape]
        sizes[self.axis] = 0
        return np.empty(sizes, self.type.dtype)

    def between(self, start: int, stop: int) -> tuple[slice, ...]:
        """Returns the index that selects the positions from `start` to `stop`."""
        return (*[slice(None)] * self.axis, slice(start, stop))

    def with_room(self, filled: Array, capacity: int) -> Array:
        shape = (*filled.shape[: self.axis], capacity, *filled.shape[self.axis + 1 :])
        try:
            array = np.zeros(shape, filled.dtype)  # a pickle of a view holds all of it
        except (MemoryError, ValueError):
            raise InputError(f"a cache of {capacity:,} positions cannot be allocated") from None
        array[self.between(0, filled.shape[self.axis])] = filled
        return array

    def batch_axis(self, before: int, after: int) -> int:
        """Returns the batch axis, for a selection of `after` sequences out of `before`."""
        if dynamic := self._dynamic_axes:
            return dynamic[0]
        axes = [n for n, size in enumerate(self.type.shape) if size == before]
        if not axes or after != before:
            raise InputError(
                f"the cache {self.name!r} is {self.type}, "
                f"so it cannot hold {after} chosen sequences out of {before}"
            )
        is_stacked = len(self.type.shape) == 5 and self.type.shape[0] == 2  # keys, then values
        return axes[1] if is_stacked and before == 2 and len(axes) > 1 else axes[0]


@dataclass(frozen=True)
class KVCache:
    """A change returns a new cache and leaves this one valid, so a failed step needs no undo.

    That holds for an interrupt too. The two may share arrays, since only positions beyond
    `length` are ever written.
    """

    layouts: tuple[CacheLayout, ...]
    capacity: int
    length: int = 0
    batch: int = 0
    arrays: Mapping[str, Array] = field(default_factory=dict)
    mask: Array | None = None

    def begun(self, batch: int) -> KVCache:
        arrays = {layout.name: layout.empty(batch) for layout in self.layouts}
        return KVCache(self.layouts, self.capacity, 0, batch, arrays)

    def appended(self, parts: Mapping[str, Array], mask: Array | None) -> KVCache:
        counts = {parts[layout.name].shape[layout.axis] for layout in self.layouts}
        if len(counts) > 1:
            raise ModelError(f"the model's caches grow by different amounts: {sorted(counts)}")
        longer = self.extended(counts.pop(), mask)
        for x in self.layouts:
            longer.arrays[x.name][x.between(self.length, longer.length)] = parts[x.name]
        return longer

    def extended(self, count: int, mask: Array | None = None) -> KVCache:
        """Returns the cache with `count` more positions, which the caller fills."""
        end, arrays, first = self.length + count, self.arrays, self.layouts[0]
        capacity = self.capacity if end <= self.capacity else max(end, 2 * self.capacity)
        if capacity > arrays[first.name].shape[first.axis]:
            arrays = {x.name: x.with_room(self._filled(x), capacity) for x in self.layouts}
        return KVCache(self.layouts, capacity, end, self.batch, arrays, mask)

    def rewound(self, length: int) -> KVCache:
        if length > self.length:
            raise InputError(f"cannot rewind to {length}: the length is {self.length}")
        return replace(self, length=length) if length else KVCache(self.layouts, self.capacity)

    def selected(self, rows: Array) -> KVCache:
        batch = self.batch if self.length else 0
        if ((rows < 0) | (rows >= batch)).any():
            raise InputError(f"rows must be within the batch of {batch}, not {rows.tolist()}")
        if np.array_equal(rows, np.arange(batch)):
            return self
        arrays = {}
        for layout in self.layouts:
            chosen = self._filled(layout).take(rows, layout.batch_axis(batch, len(rows)))
            arrays[layout.name] = layout.with_room(chosen, self.capacity)
        mask = None if self.mask is None else self.mask[rows]
        return replace(self, batch=len(rows), arrays=arrays, mask=mask)

    def _filled(self, layout: CacheLayout) -> Array:
        return self.arrays[layout.name][layout.between(0, self.length)]
