"""An onnxruntime-compatible `InferenceSession`, so that its users change one line."""

from __future__ import annotations

import enum
import functools
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anyshape import api, peer_options
from anyshape.backends.selection import runs_here
from anyshape.errors import ChangedFileError, Error, InputError, ModelError, UnsupportedError
from anyshape.runtime.callbacks import stop_check
from anyshape.runtime.image import Array

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TARGETS = {_CUDA: "cuda", _CPU: "cpu"}
# onnxruntime lists it as available, so clients pass it on, but it runs no standard operator.
_INERT_PROVIDER = "AzureExecutionProvider"
_ELEMENT_NAMES = {"float32": "float", "float64": "double"}

# What onnxruntime raises for the same causes. Its choice among them is not predictable.
_PEER_ERRORS = {
    InputError: ("InvalidArgument", "Fail", "RuntimeException"),
    UnsupportedError: ("NotImplemented", "InvalidGraph", "Fail"),
    ChangedFileError: ("Fail",),
    ModelError: ("NoSuchFile", "InvalidProtobuf", "InvalidGraph", "InvalidArgument", "Fail"),
}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` and `precision` have an effect: anyshape lacks the rest."""

    intra_op_num_threads: int = 0  # 0 takes all the cores that the process may use
    inter_op_num_threads: int = 0
    graph_optimization_level: Any = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: Any = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    precision: str = "full"
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def add_initializer(self, name: str, value: Any) -> None:
        """Replaces a weight by an array or an `OrtValue`, which a session copies."""
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[os.path.normpath(name)] = memoryview(buffer).cast("B")[:length]

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise Error(f"the session options have no entry {key!r}")
        return self._entries[key]


@dataclass
class RunOptions:
    terminate: bool = False  # refuses calls, and stops those that are running
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def get_available_providers() -> list[str]:
    return [name for name in _TARGETS if _is_available(name)]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,  # such as disabled_optimizers, which name parts of onnxruntime
    ) -> None:
        self._options = sess_options or SessionOptions()
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # optimum reads it
        for name, advice in {
            "enable_profiling": "use `anyshape explain`",
            "optimized_model_filepath": "use `anyshape compile`",
        }.items():
            if getattr(self._options, name, None):
                warnings.warn(f"anyshape ignores the option {name}: {advice}", stacklevel=2)
        try:
            source = _with_given_weights(path_or_bytes, self._options)
        except Error as error:
            raise _catchable(error) from error.__cause__
        self._has_given_weights = source is not path_or_bytes
        self._open(source, _first_available(providers))

    def _open(self, source: Any, provider: str) -> None:
        threads = max(self._options.intra_op_num_threads, 0) or None
        precision = getattr(self._options, "precision", "full")  # onnxruntime's options have none
        try:
            model = api.compile(
                source,
                target=_TARGETS[provider],
                threads=threads,
                precision=precision,
            )
        except Error as error:
            raise _catchable(error) from error.__cause__
        self._model, self._run, self._provider = model, model._run, provider
        self._positions = {name: i for i, name in enumerate(model._output_names)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        """Runs the model, and returns the outputs that are named, or all of them."""
        try:
            if not hasattr(input_feed, "items"):
                kind = type(input_feed).__name__
                raise InputError(f"input_feed must map names to arrays, not be a {kind}")
            for name in output_names or ():
                if name not in self._positions:
                    known = ", ".join(map(repr, self._positions))
                    raise InputError(f"unknown output {name!r}: the model gives {known}")
            if run_options is None:
                results = self._run(input_feed)
            else:
                results = self._run_stoppably(run_options, input_feed)
        except Error as error:
            raise _catchable(error) from error.__cause__
        return [results[self._positions[n]] for n in output_names] if output_names else results

    def _run_stoppably(self, options: Any, feed: Mapping[str, Any]) -> list[Array]:
        def check() -> None:
            if options.terminate:
                raise InputError("the call is stopped, since run_options.terminate is set")

        if peer_options.calls_on(options):
            raise UnsupportedError("adapters are not supported: give their weights as inputs")
        check()
        token = stop_check.set(check)
        try:
            return self._run(feed)
        finally:
            stop_check.reset(token)

    def get_inputs(self) -> list[NodeArg]:
        return [self._argument("inputs", info.name, info) for info in self._model.inputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        declared, optional = self._model._declared, self._model._optional
        return [self._argument("inputs", n, declared[n]) for n in declared if n in optional]

    def get_outputs(self) -> list[NodeArg]:
        model = self._model
        derived = {info.name: info for info in model.outputs} if model._first else {}
        return [self._argument("outputs", n, derived.get(n)) for n in model._output_names]

    def _argument(self, side: str, name: str, derived: api.TensorInfo | None) -> NodeArg:
        """Sizes have the names that the file gives them, and are None where it gives none."""
        description = self._model._provider.interface.description
        element, shape = description.get(side, {}).get(name, ("undefined", None))
        if derived is not None:
            if element == "undefined":
                element = _ELEMENT_NAMES.get(derived.dtype.name, derived.dtype.name)
            if shape is None or len(shape) != len(derived.shape):
                shape = derived.shape
            sizes = zip(shape, derived.shape, strict=True)
            shape = [known if isinstance(known, int) else given for given, known in sizes]
        return NodeArg(name, f"tensor({element})", list(shape or ()))

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**self._model._provider.interface.description.get("metadata", {}))

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self._provider, _CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        if (provider := _first_available(providers)) != self._provider:
            is_plain = self._model_path and not self._has_given_weights
            self._open(self._model_path if is_plain else self._model._source, provider)

    def disable_fallback(self) -> None:
        """A session never changes its provider by itself, so there is nothing to turn off."""


def _with_given_weights(model: Any, options: Any) -> Any:
    """Returns `model`, or a source of it with the weights that `options` have been given."""
    own = options if isinstance(options, SessionOptions) else SessionOptions()
    for method, arguments in peer_options.calls_on(options):
        getattr(own, method)(*arguments)
    if not (own._initializers or own._files):
        return model
    from anyshape.frontends.onnx import OnnxSource
    from anyshape.frontends.onnx.replacements import Replacements

    arrays = {
        name: np.array(value.numpy() if hasattr(value, "numpy") else value, order="C")
        for name, value in own._initializers.items()
    }
    files = {name: bytes(data) for name, data in own._files.items()}
    return OnnxSource(model, replacements=Replacements(arrays, files))


def _is_available(provider: str) -> bool:
    return provider in _TARGETS and runs_here(_TARGETS[provider])


def _first_available(providers: Any) -> str:
    for entry in [providers] if isinstance(providers, str) else providers or ():
        name = entry if isinstance(entry, str) else entry[0]
        if _is_available(name):
            return name
        if name != _INERT_PROVIDER:
            warnings.warn(f"the provider {name!r} is not available, and is skipped", stacklevel=3)
    return _CPU


def _catchable(error: Error) -> Error:
    """Makes an error an instance of onnxruntime's exceptions too, if a client has imported them."""
    peer = sys.modules.get(peer_options.PEER)
    if peer is None or type(error) not in _PEER_ERRORS:
        return error
    own: type = type(error)
    return _with_peer_bases(own, peer)(*error.args).with_traceback(error.__traceback__)


@functools.cache
def _with_peer_bases(own: type[Error], peer: Any) -> type[Error]:
    bases = (getattr(peer, name) for name in _PEER_ERRORS[own] if hasattr(peer, name))
    members = {"__module__": own.__module__, "__reduce__": lambda self: (own, self.args)}
    return type(own.__name__, (own, *bases), members)
