"""The `forward` of an accelerated model of transformers: finds or makes the recording of a call.

A call that cannot be recorded takes the way of any other module, through Dynamo.
"""

from __future__ import annotations

import logging
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch._dynamo.exc import Unsupported
from torch.autograd import forward_ad

from anyshape import progress
from anyshape.errors import InputError, ModelError, UnsupportedError
from anyshape.pytorch.capture.structure import Arguments, Parameters, replaced
from anyshape.pytorch.graph_compiler import GraphCompiler
from anyshape.pytorch.pretrained import caches
from anyshape.pytorch.pretrained.examples import cache_in, examples_for, tokens_of
from anyshape.pytorch.pretrained.recording import (
    EagerCall,
    Recording,
    UnrecordableError,
    flattened,
    record,
    tensors_of,
    watch_for,
)
from anyshape.pytorch.pretrained.replay import Replay
from anyshape.pytorch.pretrained.watch import Reads, Watch, eager
from anyshape.pytorch.tensors import as_array
from anyshape.storage import cache as disk

_CONSTANTS = (type(None), bool, int, float, str)
_MASK = "attention_mask"
_MOST_RECORDINGS = 16
_NO_RESULT = object()
_log = logging.getLogger("anyshape")


class _Call(NamedTuple):
    key: Any  # all that a trace depends on among the arguments, besides their sizes
    arguments: Arguments
    tensors: list[torch.Tensor]
    cache: Any

    @property
    def batch_and_step(self) -> tuple[int, int]:
        batch, step, *_ = self.arguments[tokens_of(self.arguments) or ""].shape
        return batch, step


class PretrainedForward:
    def __init__(
        self,
        module: torch.nn.Module,
        forward: Callable[..., Any],
        general: Callable[..., Any],
        compiler: GraphCompiler,
    ) -> None:
        self._module, self._forward, self._general = module, forward, general
        self._options, self._parameters = compiler.options, Parameters.of(forward)
        self._takes_mask = _MASK in self._parameters.positional
        self.replays: dict[Any, list[Replay]] = {}
        self._refused: set[Any] = set()
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._described(args, kwargs)
        if call and call.key not in self._refused:
            if (result := self._replayed(call)) is not _NO_RESULT:
                return result
            with self._lock:
                if (result := self._find_or_record(call)) is not _NO_RESULT:
                    return result
        self._widen(self._parameters.bind(args) | kwargs)
        with progress.on_terminal():
            return self._general(*args, **kwargs)

    def _widen(self, arguments: Arguments) -> None:
        if self._options.precision != "full" and (cache := cache_in(arguments)) is not None:
            dtype: Any = self._module.dtype
            if dtype == torch.float32:
                caches.widen(cache)

    def _in_pytorch(self, call: _Call) -> Any:
        self._widen(call.arguments)
        with eager():
            return self._forward(**call.arguments)

    def _described(self, args: tuple[Any, ...], kwargs: Arguments) -> _Call | None:
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or _is_intercepted():
            return None
        arguments = self._parameters.bind(args) | kwargs
        if len(args) > len(self._parameters.positional) or len(arguments) < len(args) + len(kwargs):
            return None
        cache, layers = cache_in(arguments), None
        if cache is not None:
            if not (layers := caches.describe(cache)) or not (name := tokens_of(arguments)):
                return None
            # `generate` drops a mask of ones. With it, one trace serves padded batches too.
            if self._takes_mask and arguments.get(_MASK) is None and name == "input_ids":
                batch, step = arguments[name].shape
                arguments[_MASK] = torch.ones(
                    batch, cache.get_seq_length() + step, dtype=torch.int64
                )
        arguments = dict(sorted(arguments.items()))
        items, structure = flattened(arguments)
        tensors, kinds = [], list[Any]()
        for x in items:
            if type(x) is torch.Tensor and x.is_cpu and x.layout == torch.strided:
                tensors.append(x)
                kinds.append((x.dtype, x.ndim))
            elif type(x) in _CONSTANTS:
                kinds.append(repr(x))
            else:
                return None
        key = structure, tuple(kinds), layers, torch.get_default_dtype()
        return _Call(key, arguments, tensors, cache)

    def _replayed(self, call: _Call) -> Any:
        for replay in self.replays.get(call.key, ()):
            if not (replay.watch.is_unchanged() or self._is_current(replay, call)):
                continue
            try:
                step = self._step(replay.recording, call)
            except caches.MisfitError:
                continue
            arrays = [
                *(np.require(as_array(x), requirements=("C", "A")) for x in call.tensors),
                *(step.arrays if step else ()),
            ]
            if not replay.is_ready():
                if not replay.holds_for(arrays):
                    continue
                try:
                    replay.prepare()
                except ModelError:
                    self._refused.add(call.key)
                    break
            try:
                return replay.run(arrays, call.tensors, step)
            except InputError:
                if replay.holds_for(arrays):  # the input is at fault, and torch has its own errors
                    return self._in_pytorch(call)
        return _NO_RESULT

    @staticmethod
    def _step(recording: Recording, call: _Call) -> caches.InPlace | None:
        if call.cache is None:
            return None
        return caches.InPlace(call.cache, recording.groups, *call.batch_and_step)

    def _is_current(self, replay: Replay, call: _Call) -> bool:
        watch = watch_for(self._module, self._forward, call.arguments, replay.recording.reads)
        if watch.digest == replay.recording.digest:
            replay.follow(self._module, watch)
            return True
        self.replays[call.key] = [x for x in self.replays.get(call.key, ()) if x is not replay]
        return False

    def _add(self, recording: Recording, call: _Call) -> None:
        if self._is_current(replay := Replay(recording, self._options), call):
            self.replays[call.key] = [replay, *self.replays.get(call.key, ())]

    def _find_or_record(self, call: _Call) -> Any:
        versions = torch.__version__, transformers.__version__, sys.version
        state = Watch(self._module, Reads()).digest
        name = repr(("recordings", versions, call.key, self._options.precision == "full", state))
        known = [replay.recording for replay in self.replays.get(call.key, ())]
        for recording in pickle.loads(disk.fetch_bytes(name) or pickle.dumps([])):
            if all(recording.program != each.program for each in known):
                self._add(recording, call)
        if (result := self._replayed(call)) is not _NO_RESULT or call.key in self._refused:
            return result
        if sum(map(len, self.replays.values())) >= _MOST_RECORDINGS:
            return _NO_RESULT
        # PyTorch answers first, so a call that turns out to have other effects has them only once.
        before, random_state = replaced(call.arguments, {}), torch.get_rng_state()
        result = self._in_pytorch(call)
        if not torch.equal(random_state, torch.get_rng_state()) or not self._record(
            call, before, result
        ):
            self._refused.add(call.key)
            return result
        recordings = [replay.recording for replay in self.replays[call.key]]
        disk.store_bytes({name: pickle.dumps(recordings)})
        if call.cache is not None:
            call.cache.__dict__, after = vars(cache_in(before)), vars(call.cache)
        if (native := self._replayed(call)) is not _NO_RESULT:
            return native
        if call.cache is not None:
            call.cache.__dict__ = after
        return result

    def _record(self, call: _Call, before: Arguments, result: Any) -> bool:
        """Traces ever more special examples, until one holds for the call."""
        groups, is_narrow = [], self._options.precision != "full"
        if call.cache is not None:
            try:
                step = call.batch_and_step[1]
                groups = caches.groups_of(cache_in(before), call.cache, step, is_narrow)
            except caches.MisfitError:
                return False
        answered, examples = (
            EagerCall(call.tensors, call.cache, groups, result),
            examples_for(before, groups),
        )
        *general, own = examples

        def is_served(example: Arguments) -> bool:
            tensors = tensors_of(example)
            return any(replay.holds_for(tensors) for replay in self.replays.get(call.key, ()))

        with progress.on_terminal(), progress.stage(f"Tracing {type(self._module).__name__}"):
            for example in (*general, own):
                if not is_served(own) and not is_served(example):
                    try:
                        self._add(record(self._module, self._forward, example, answered), call)
                    except (UnrecordableError, Unsupported, UnsupportedError) as error:
                        _log.info("%s is left to Dynamo: %s", type(self._module).__name__, error)
                        break
                    except Exception:  # another example may do; else Dynamo meets it, and warns
                        _log.info("a trace failed", exc_info=True)
        return is_served(own)


def _is_intercepted() -> bool:
    modules = torch.nn.modules.module
    has_hooks = modules._global_forward_hooks or modules._global_forward_pre_hooks
    has_modes = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
    is_transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return bool(has_hooks or has_modes or is_transformed)
