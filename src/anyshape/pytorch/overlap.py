"""Checks how a graph's arguments lie in memory, which Dynamo does not guard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from anyshape.pytorch.tensors import span_bytes


class Placement:
    """What a functional graph takes for granted about its arguments.

    That is, which of them share memory with one that is written, and how; and for `as_strided`,
    which counts from the start of a storage, where in theirs they begin.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        written: Sequence[int],
        is_merged: bool,
    ) -> None:
        """`module` and `examples` are from Dynamo, and the others say what became of them."""
        names = [str(node.target) for node in module.graph.nodes if node.op.startswith("call_")]
        self._reads_offsets = any("as_strided" in n or "storage_offset" in n for n in names)
        # torch passes the overlapping arguments that it notices as one, and rebuilds each from it.
        is_merged = is_merged and bool(written)
        self._written = range(len(examples)) if is_merged else written
        self._traced = self._offsets(examples), self._overlaps(examples) if is_merged else []

    @property
    def matters(self) -> bool:
        return bool(self._written) or self._reads_offsets

    def holds_for(self, arguments: Sequence[Any]) -> bool:
        return (self._offsets(arguments), self._overlaps(arguments)) == self._traced

    def _offsets(self, arguments: Sequence[Any]) -> list[Any]:
        return [x.storage_offset() for x in arguments if self._reads_offsets and torch.is_tensor(x)]

    def _overlaps(self, arguments: Sequence[Any]) -> list[Any]:
        spans = {
            place: (x.data_ptr(), x.data_ptr() + span_bytes(x))
            for place, x in enumerate(arguments if self._written else ())
            if isinstance(x, torch.Tensor) and x.numel()
        }
        return [
            (place, other, _layout(arguments[place]), _layout(arguments[other]))
            for place in self._written
            if place in spans
            for other, (start, end) in spans.items()
            if other != place and start < spans[place][1] and spans[place][0] < end
        ]


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset()
