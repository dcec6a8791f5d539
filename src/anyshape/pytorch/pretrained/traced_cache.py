"""The cache that a model is traced with. It has no branch on a length, not even on 0."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, EncoderDecoderCache

from anyshape.frontends.aten.program import Program
from anyshape.pytorch.capture.stand_ins import STAND_INS
from anyshape.pytorch.pretrained.caches import BIAS, Group, layer_at, parts_of, positions

_START = 4  # of a sliding window's example


# torch would spend most of a trace on the strides of a slice and a concatenation.
@torch.library.custom_op(f"{STAND_INS}::cached", mutates_args=())
def _cached(
    buffer: torch.Tensor, new: torch.Tensor | None, batch: int, start: int, total: int
) -> torch.Tensor:
    """`total` positions: those of `buffer` from `start` on, and at their end the `new` ones."""
    parts = [] if new is None else [new]
    return torch.cat([buffer.narrow(2, start, total - sum(x.shape[2] for x in parts)), *parts], 2)


@_cached.register_fake
def _(buffer: torch.Tensor, new: Any, batch: int, start: int, total: int) -> torch.Tensor:
    return buffer.new_empty(batch, buffer.shape[1], total, buffer.shape[3])


class Slots:
    """The tensors of a cache in a trace: each group's positions and buffers, and what is new."""

    def __init__(self) -> None:
        self.groups: list[list[torch.Tensor]] = []
        self.new: dict[str, torch.Tensor] = {}  # by "GROUP_MEMBER"


def stand_in(real: Any, groups: Sequence[Group], batch: int, step: int, past: int | None) -> Any:
    """`past` replaces the length of self-attention's cache."""
    cache, slots = copy.copy(real), Slots()
    if type(cache) is EncoderDecoderCache:
        cache.self_attention_cache, cache.cross_attention_cache = map(copy.copy, parts_of(real))
        cache.is_updated = dict(real.is_updated)
    cache.slots, parts = slots, parts_of(cache)
    for part in parts:
        part.layers = list(part.layers)
    for number, group in enumerate(groups):
        part, index, kind = group.members[0]
        like = layer_at(parts_of(real), part, index)
        seen = like.get_seq_length()
        length, start = getattr(like, kind).shape[2] if seen else 0, _START * like.is_sliding
        if past and not part:
            seen, length = past, past - start
        lengths = positions(group, batch, step, start, length, seen - length)
        slots.groups.append([torch.from_numpy(lengths)])
        for member, (part, index, kind) in enumerate(group.members):
            buffer = torch.empty(1, group.heads, 1, group.depth, dtype=getattr(torch, group.stored))
            vars(buffer)["_dynamo_static_indices"] = {1, 3}
            slots.groups[number].append(buffer)
            if not isinstance(layer := layer_at(parts, part, index), _TracedLayer):
                layer = parts[part].layers[index] = _TracedLayer(layer, group, slots)
            layer.places[kind] = number, member
    return cache


def free_buffers(program: Program, groups: Sequence[Sequence[str]]) -> None:
    """Names the batch and the capacity of each group's buffers, which no trace looks at."""
    entries = {entry["name"]: entry for entry in program["inputs"]}
    for number, (_, *buffers) in enumerate(groups):
        for name in buffers:
            entries[name]["shape"][::2] = f"cached_rows_{number}", f"capacity_{number}"


class _TracedLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    def __init__(self, like: Any, group: Group, slots: Slots) -> None:
        self.dtype, self.device = getattr(torch, group.dtype), torch.device("cpu")
        self.is_initialized, self.is_sliding = True, like.is_sliding
        self.sliding_window = getattr(like, "sliding_window", -1)
        self.places: dict[str, tuple[int, int]] = {}  # the group and the member, by kind
        self._slots, self._is_filled_at_once = slots, group.is_filled_at_once
        self._grows = group.grows

    def _positions(self) -> Any:
        return self._slots.groups[self.places["keys"][0]][0].shape

    def _new(self, kind: str) -> torch.Tensor | None:
        group, member = self.places[kind]
        return self._slots.new.get(f"{group}_{member}")

    def _whole(self, kind: str) -> torch.Tensor:
        (group, member), new, sizes = self.places[kind], self._new(kind), self._positions()
        if new is not None and self._is_filled_at_once:
            return new.to(self.dtype)
        buffer, start = self._slots.groups[group][1 + member], self._when_sliding(3)
        assert (new is not None) == self._grows, "a layer is read before it is updated"
        batch = sizes[0] if new is None else new.shape[0]
        whole: torch.Tensor = _cached(buffer, new, batch, start, sizes[1])
        return whole.to(self.dtype)

    def _when_sliding(self, axis: int) -> Any:
        return self._positions()[axis] - BIAS if self.is_sliding else 0

    @property
    def keys(self) -> torch.Tensor:  # type: ignore[override]
        return self._whole("keys")

    @property
    def values(self) -> torch.Tensor:  # type: ignore[override]
        return self._whole("values")

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        assert self._new("keys") is None, "a layer of the cache is updated twice"
        for kind, x in (("keys", key_states), ("values", value_states)):
            group, member = self.places[kind]
            self._slots.new[f"{group}_{member}"] = x.to(self._slots.groups[group][1].dtype)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        assert self._new("keys") is None and self._grows and not self._is_filled_at_once
        return self._positions()[1], self._when_sliding(4)

    def get_seq_length(self) -> Any:
        length = self._positions()[2] - BIAS if self._new("keys") is None else self.keys.shape[2]
        return length + self._when_sliding(4)

    def get_max_length(self) -> int:
        return self.sliding_window
