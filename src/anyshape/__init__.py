"""anyshape: compile a tensor graph once, run it at any shape."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from anyshape.errors import Error, InputError, ModelError

if TYPE_CHECKING:
    from anyshape import kit, ops
    from anyshape.api import Model, compile
    from anyshape.frontends.onnx import infer_shapes
    from anyshape.rules import ShapeRule
    from anyshape.session import InferenceSession, SessionOptions

__all__ = [
    "Error", "InferenceSession", "InputError", "Model", "ModelError", "SessionOptions",
    "ShapeRule", "compile", "infer_shapes", "kit", "ops",
]  # fmt: skip

# Imported on first use: onnx and LLVM take a while to load.
_HOMES = {
    "InferenceSession": "session",
    "Model": "api",
    "SessionOptions": "session",
    "ShapeRule": "rules",
    "compile": "api",
    "infer_shapes": "frontends.onnx",
}


def __getattr__(name: str) -> Any:
    if name in ("kit", "ops"):
        return importlib.import_module(f"anyshape.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'anyshape' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"anyshape.{_HOMES[name]}"), name)
    return globals()[name]
