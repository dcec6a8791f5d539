"""The `forward` of an accelerated model of transformers: finds or makes the recording of a call.

A call that cannot be recorded takes the way of any other module, through Dynamo.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo.exc import Unsupported
from torch.autograd import forward_ad

from anyshape import progress
from anyshape.errors import InputError, ModelError, UnsupportedError
from anyshape.pytorch.capture.structure import Arguments, Parameters, replaced
from anyshape.pytorch.graph_compiler import GraphCompiler
from anyshape.pytorch.pretrained import caches
from anyshape.pytorch.pretrained.examples import cache_in, examples_for, tokens_of
from anyshape.pytorch.pretrained.library import Library
from anyshape.pytorch.pretrained.recording import (
    EagerCall,
    Recording,
    UnrecordableError,
    flattened,
    record,
    tensors_of,
)
from anyshape.pytorch.pretrained.watch import eager
from anyshape.pytorch.tensors import as_array

_CONSTANTS = (type(None), bool, int, float, str)
_MASK = "attention_mask"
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
        self.library, self._lock = Library(module, forward, self._options), threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._described(args, kwargs)
        if call and not self.library.is_refused(call.key):
            if (result := self._replayed(call)) is not _NO_RESULT:
                return result
            with self._lock:
                if (result := self._find_or_record(call)) is not _NO_RESULT:
                    return result
        self.library.sweep()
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
        for replay in self.library.current(call.key):
            try:
                step = self._step(replay.recording, call)
            except caches.MisfitError:
                continue
            arrays = [
                *(np.require(as_array(x), requirements=("C", "A")) for x in call.tensors),
                *(step.arrays if step else ()),
            ]
            if (native := replay.ready()) is None and not replay.holds_for(arrays):
                continue
            try:
                native = native or replay.prepare()
            except ModelError as error:
                self._refuse(call, error)
                break
            try:
                return replay.run(native, arrays, call.tensors, step)
            except InputError:
                if replay.holds_for(arrays):  # the input is at fault, and torch has its own errors
                    return self._in_pytorch(call)
        return _NO_RESULT

    @staticmethod
    def _step(recording: Recording, call: _Call) -> caches.InPlace | None:
        if call.cache is None:
            return None
        return caches.InPlace(call.cache, recording.groups, *call.batch_and_step)

    def _refuse(self, call: _Call, reason: object) -> None:
        _log.info("%s is left to Dynamo: %s", type(self._module).__name__, reason)
        self.library.refuse(call.key)

    def _find_or_record(self, call: _Call) -> Any:
        library = self.library
        library.sweep()
        if name := library.name_on_disk(call.key):
            library.fetch(call.key, name)
        if (result := self._replayed(call)) is not _NO_RESULT or library.is_refused(call.key):
            return result
        if not name or library.is_full:
            self._refuse(call, "it has many traces" if name else "it has tensors of other kinds")
            return _NO_RESULT
        # PyTorch answers first, so a call that turns out to have other effects has them only once.
        before, random_state = replaced(call.arguments, {}), torch.get_rng_state()
        rewind, result = caches.restorer(call.cache), self._in_pytorch(call)
        try:
            self._record(call, before, result, not torch.equal(random_state, torch.get_rng_state()))
        except (UnrecordableError, Unsupported, UnsupportedError, caches.MisfitError) as error:
            self._refuse(call, error)
            return result
        library.store(call.key, name)
        keep = caches.restorer(call.cache)
        rewind()
        if (native := self._replayed(call)) is _NO_RESULT:
            keep()
        return result if native is _NO_RESULT else native

    def _record(self, call: _Call, before: Arguments, result: Any, may_have_drawn: bool) -> None:
        """Traces ever more special examples, until one holds for the call."""
        groups, is_narrow = [], self._options.precision != "full"
        if call.cache is not None:
            groups = caches.groups_of(
                cache_in(before), call.cache, call.batch_and_step[1], is_narrow
            )
        answered = EagerCall(call.tensors, call.cache, groups, result, may_have_drawn)
        *general, own = examples_for(before, groups)

        def is_served(example: Arguments) -> bool:
            tensors = tensors_of(example)
            return any(replay.holds_for(tensors) for replay in self.library.current(call.key))

        with progress.on_terminal(), progress.stage(f"Tracing {type(self._module).__name__}"):
            for example in (*general, own):
                if not is_served(own) and not is_served(example):
                    try:
                        recording = record(self._module, self._forward, example, answered)
                        self.library.add(call.key, recording)
                    except (UnrecordableError, Unsupported, UnsupportedError):
                        raise
                    except Exception:  # another example may do; else Dynamo meets it, and warns
                        _log.info("a trace failed", exc_info=True)
        if not is_served(own):
            raise UnrecordableError("no trace holds for the call")


def _is_intercepted() -> bool:
    modules = torch.nn.modules.module
    has_hooks = modules._global_forward_hooks or modules._global_forward_pre_hooks
    has_modes = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
    is_transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return bool(has_hooks or has_modes or is_transformed)
