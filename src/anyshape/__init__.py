"""anyshape: compile a tensor graph once, run it at any shape."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from anyshape import import_hook, peer_options, runtime  # noqa: F401 (runtime notes the time)
from anyshape.errors import Error, InputError, ModelError

if TYPE_CHECKING:
    from anyshape import kit, ops
    from anyshape.api import Model, compile, load
    from anyshape.frontends.onnx import infer_shapes
    from anyshape.generation.decoder import Decoder, Decoding
    from anyshape.pytorch.accelerate import accelerate
    from anyshape.rules import ShapeRule
    from anyshape.session import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        InferenceSession,
        IOBinding,
        ModelMetadata,
        NodeArg,
        OrtValue,
        RunOptions,
        SessionOptions,
        disable_telemetry_events,
        enable_telemetry_events,
        get_all_providers,
        get_available_providers,
        get_device,
        preload_dlls,
        set_default_logger_severity,
        set_default_logger_verbosity,
        set_seed,
    )
    from anyshape.session.replacing import replace_onnxruntime

__all__ = [
    "Decoder", "Decoding", "Error", "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel",
    "IOBinding", "InferenceSession", "InputError", "Model", "ModelError", "ModelMetadata",
    "NodeArg", "OrtValue", "RunOptions", "SessionOptions", "ShapeRule", "accelerate", "compile",
    "disable_telemetry_events", "enable_telemetry_events", "get_all_providers",
    "get_available_providers", "get_device", "infer_shapes", "kit", "load", "ops", "preload_dlls",
    "replace_onnxruntime", "set_default_logger_severity", "set_default_logger_verbosity",
    "set_seed",
]  # fmt: skip

# Imported on first use: onnx and LLVM take a while to load. The rest are in `session`.
_HOMES = {
    "Decoder": "generation.decoder",
    "Decoding": "generation.decoder",
    "Model": "api",
    "ShapeRule": "rules",
    "accelerate": "pytorch.accelerate",
    "compile": "api",
    "infer_shapes": "frontends.onnx",
    "load": "api",
    "replace_onnxruntime": "session.replacing",
}

import_hook.after_import(peer_options.PEER, peer_options.note_calls)


def __getattr__(name: str) -> Any:
    if name in ("backend", "kit", "ops"):
        return importlib.import_module(f"anyshape.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("anyshape")
    if name not in __all__:
        raise AttributeError(f"module 'anyshape' has no attribute {name!r}")
    home = importlib.import_module(f"anyshape.{_HOMES.get(name, 'session')}")
    globals()[name] = getattr(home, name)
    return globals()[name]
