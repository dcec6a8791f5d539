"""Runs a compiled trace on torch tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from anyshape.api.model import Model
from anyshape.errors import InputError
from anyshape.pytorch.capture.traces import Trace
from anyshape.pytorch.tensors import as_array, as_tensor


def run_on_tensors(model: Model, names: Sequence[str], leaves: Sequence[Any]) -> list[Any]:
    """Neither dense inputs nor results are copied."""
    feed = {
        name: np.array(x, np.int64) if type(x) is int else as_array(x) if x.is_cpu else x
        for name, x in zip(names, leaves, strict=True)
    }
    return [as_tensor(y) if type(y) is np.ndarray else torch.as_tensor(y) for y in model._run(feed)]


class TracedProgram:
    def __init__(self, trace: Trace, model: Model) -> None:
        self.trace, self.model = trace, model
        self._names = [entry["name"] for entry in trace.program["inputs"]]
        self._state = list(trace.state.values())
        self._only_computes = not (trace.written or trace.numbers or trace.aliases)

    def run(self, leaves: list[Any], holders: list[Any], state: list[Any] | None = None) -> Any:
        trace = self.trace
        if self._only_computes:
            results = run_on_tensors(self.model, self._names, leaves)
        else:
            results = self._run_in_full(leaves + (self._state if state is None else state))
        return trace.convention.outcome.apply(results, holders)

    def _run_in_full(self, inputs: list[Any]) -> list[Any]:
        trace = self.trace
        for place in trace.written:
            self._refuse_overlap(inputs, place)
        results = run_on_tensors(self.model, self._names, inputs)
        for place, kind in trace.numbers.items():
            results[place] = kind(results[place].item())
        for place, update in zip(reversed(trace.written), reversed(results), strict=False):
            with torch.no_grad():
                inputs[place].copy_(update)
        tensors = inputs + results
        for place, source in trace.aliases.items():
            results[place] = tensors[source]
        return results

    def _refuse_overlap(self, inputs: Sequence[Any], place: int) -> None:
        written = inputs[place]
        for other, x in enumerate(inputs):
            if other != place and torch.is_tensor(x) and _may_overlap(x, written):
                raise InputError(
                    f"input {self._names[place]!r} is written, "
                    f"so it cannot share memory with {self._names[other]!r}"
                )


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the spans from their first to their last bytes meet, on any device."""

    def end(x: torch.Tensor) -> int:
        last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    is_possible = a.device == b.device and a.numel() > 0 and b.numel() > 0
    return is_possible and a.data_ptr() < end(b) and b.data_ptr() < end(a)
