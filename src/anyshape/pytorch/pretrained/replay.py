"""Runs a recording as native code, for as long as nothing that it depends on has changed."""

from __future__ import annotations

import ctypes
import functools
import json
import operator
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from anyshape import progress
from anyshape.api.cached import KeyedProvider
from anyshape.api.model import Model
from anyshape.backends.selection import backend_for
from anyshape.compiler import Options
from anyshape.frontends.aten.archive import AtenSource
from anyshape.graph import Array, TensorType
from anyshape.pytorch.compiled_graph import TorchOptions
from anyshape.pytorch.pretrained.caches import InPlace
from anyshape.pytorch.pretrained.recording import Recording, Result, weights_of
from anyshape.pytorch.pretrained.watch import Watch
from anyshape.pytorch.saving import holds_for
from anyshape.pytorch.tensors import as_tensor, host_arrays
from anyshape.runtime.dtypes import numpy_dtype
from anyshape.runtime.system import forks
from anyshape.storage.checksums import checksum

_version = operator.attrgetter("_version")
_FIRST_PROCESS = os.getpid()


@functools.cache
def _openmp() -> ctypes.CDLL | None:
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None


class Native(NamedTuple):
    """A recording's code, with the weights that it reads or has packed."""

    model: Model
    threads: int
    weights: list[torch.Tensor]
    table: Array  # of their addresses
    counted: list[torch.Tensor]  # those that are packed, and whose changes torch counts
    versions: list[int]


class Replay:
    def __init__(self, recording: Recording, options: TorchOptions) -> None:
        self.recording, self._options, self._lock = recording, options, threading.Lock()
        places = {name: place for place, name in enumerate(recording.inputs)}
        self._order = [places[entry["name"]] for entry in recording.program["inputs"]]
        self._native: Native | None = None
        self._weights: list[torch.Tensor] = []  # aliases, so that no address is used twice

    @property
    def model(self) -> Model | None:
        return self._native.model if self._native else None

    def follow(self, module: torch.nn.Module, watch: Watch) -> None:
        """Takes the module's weights as they are now. `watch` tells when to do so again."""
        named = weights_of(module)
        with self._lock:
            weights, native = (
                [named[name].detach() for name in self.recording.weights],
                self._native,
            )
            table = np.array([x.data_ptr() for x in weights], np.int64)
            if native and not self._options.frozen:
                self._native = native._replace(weights=weights, table=table)
            elif native and not np.array_equal(native.table, table):
                self._native = None
            self._weights, self._table, self.watch = weights, table, watch

    def holds_for(self, arrays: Sequence[Any]) -> bool:
        return holds_for(
            self.recording.program, dict(zip(self.recording.inputs, arrays, strict=True))
        )

    def ready(self) -> Native | None:
        native = self._native
        return native if native and native.versions == list(map(_version, native.counted)) else None

    def prepare(self) -> Native:
        """Compiles, unless the code and its packed weights are current."""
        with forks.held_off(), self._lock, progress.on_terminal():
            if (native := self.ready()) is None:
                self._native = None  # the stale copy goes before the next is made
                counted = [
                    x for x in self._weights if self._options.frozen and not x.is_inference()
                ]
                parts = self._weights, self._table, counted, list(map(_version, counted))
                threads = self._options.threads or torch.get_num_threads()
                self._native = native = Native(self._compiled(threads), threads, *parts)
            return native

    def _compiled(self, threads: int) -> Model:
        recording, options = self.recording, self._options
        weights = dict(zip(recording.weights, self._weights, strict=True))
        constants = host_arrays(recording.constants | (weights if options.frozen else {}))
        live = {
            name: TensorType(numpy_dtype(x.dtype), tuple(x.shape))
            for name, x in weights.items()
            if not options.frozen
        }
        source, backend = AtenSource(recording.program, constants, live), backend_for("cpu")
        key = checksum(f"{json.dumps(recording.program)} {recording.digest} {bool(live)}".encode())
        chosen = Options(strict=True, precision=options.precision)
        provider = KeyedProvider(source, key.hex(), constants, chosen, backend)
        return Model(provider, backend, threads)

    def run(
        self,
        native: Native,
        arrays: list[Any],
        tensors: Sequence[torch.Tensor],
        step: InPlace | None,
    ) -> Any:
        """Raises `InputError`, and changes nothing, if a guard does not hold."""
        recording = self.recording
        arrays = [arrays[place] for place in self._order]
        arrays += [native.table] if native.weights and not self._options.frozen else []
        # A forked child has none of torch's threads.
        has_team = os.getpid() == _FIRST_PROCESS and 1 < native.threads == torch.get_num_threads()
        outputs = native.model._run_dense(arrays, _openmp() if has_team else None)
        if step:
            new = [outputs.pop() if group.grows else None for group in reversed(recording.groups)]
            step.append(new[::-1], recording.updated)
        results = list(map(as_tensor, outputs))
        return Result(recording.result, tensors, results, step and step.cache).load()
