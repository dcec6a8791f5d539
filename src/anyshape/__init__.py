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
        GraphOptimizationLevel,
        InferenceSession,
        RunOptions,
        SessionOptions,
        get_available_providers,
    )

__all__ = [
    "Decoder", "Decoding",
    "Error", "ExecutionMode", "GraphOptimizationLevel", "InferenceSession", "InputError", "Model",
    "ModelError", "RunOptions", "SessionOptions", "ShapeRule", "accelerate", "compile",
    "get_available_providers", "infer_shapes", "kit", "load", "ops",
]  # fmt: skip

# Imported on first use: onnx and LLVM take a while to load.
_HOMES = {
    "Decoder": "generation.decoder",
    "Decoding": "generation.decoder",
    "ExecutionMode": "session",
    "GraphOptimizationLevel": "session",
    "InferenceSession": "session",
    "Model": "api",
    "RunOptions": "session",
    "SessionOptions": "session",
    "ShapeRule": "rules",
    "accelerate": "pytorch.accelerate",
    "compile": "api",
    "get_available_providers": "session",
    "infer_shapes": "frontends.onnx",
    "load": "api",
}

import_hook.after_import(peer_options.PEER, peer_options.note_calls)


def __getattr__(name: str) -> Any:
    if name in ("backend", "kit", "ops"):
        return importlib.import_module(f"anyshape.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'anyshape' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"anyshape.{_HOMES[name]}"), name)
    return globals()[name]
