"""The options of a session and of a call, and what they change in the model."""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from anyshape import peer_options
from anyshape.errors import Error, ModelError, UnsupportedError

# The other entries tune onnxruntime, or allow it to be less exact.
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class SessionOptions:
    """What could change a result is honoured or refused. What tunes onnxruntime has no effect."""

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
    execution_order: Any = ExecutionOrder.DEFAULT
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _named_sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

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

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._named_sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_sizes[denotation.lower()] = size

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise UnsupportedError(
            f"the operators in '{path}' are built for onnxruntime: define them with anyshape.kit"
        )

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key == _WEIGHTS_FOLDER:
            raise UnsupportedError(
                f"{key} is not supported: give the model by its path, with its weights beside it"
            )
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
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise Error(f"the run options have no entry {key!r}")
        return self._entries[key]

    def add_active_adapter(self, adapter: Any) -> NoReturn:
        raise UnsupportedError("adapters are not supported: give their weights as inputs")


def as_own(options: Any) -> SessionOptions:
    """anyshape's options, with all that onnxruntime's own have been told about the model."""
    if isinstance(options, SessionOptions):
        return options
    own = SessionOptions()
    for method, arguments in peer_options.calls_on(options):
        getattr(own, method)(*arguments)
    with contextlib.suppress(RuntimeError):  # onnxruntime's word for no such entry
        own.add_session_config_entry(
            _WEIGHTS_FOLDER, options.get_session_config_entry(_WEIGHTS_FOLDER)
        )
    return own


def with_given_weights(model: Any, options: SessionOptions) -> Any:
    """Returns `model`, or a source of it with the weights that `options` have been given."""
    if not (options._initializers or options._files):
        return model
    from anyshape.frontends.onnx import OnnxSource
    from anyshape.frontends.onnx.replacements import Replacements

    arrays = {
        name: np.array(value.numpy() if hasattr(value, "numpy") else value, order="C")
        for name, value in options._initializers.items()
    }
    files = {name: bytes(data) for name, data in options._files.items()}
    return OnnxSource(model, replacements=Replacements(arrays, files))


def overridden_shapes(model: Any, options: SessionOptions) -> dict[str, list[int | None]]:
    """The free dimensions that `options` fix, as the `shapes` of `compile`."""
    if not (options._named_sizes or options._denoted_sizes):
        return {}
    from anyshape.frontends.onnx import OnnxSource

    def size_of(name: str, axis: Any) -> int | None:
        denoted = options._denoted_sizes.get(axis.denotation.lower())
        size = options._named_sizes.get(axis.dim_param, denoted)
        if size is not None and axis.dim_value > 0 and axis.dim_value != size:
            raise ModelError(
                f"input '{name}' fixes {axis.denotation} at {axis.dim_value}, not {size}"
            )
        return size

    source = model if isinstance(model, OnnxSource) else OnnxSource(model)
    shapes = {
        info.name: [size_of(info.name, axis) for axis in info.type.tensor_type.shape.dim]
        for info in source.load().graph.input
    }
    return {name: sizes for name, sizes in shapes.items() if set(sizes) - {None}}
