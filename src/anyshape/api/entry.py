"""The ways to get a model."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from anyshape.api.model import Model
from anyshape.errors import Error
from anyshape.frontends.source import ShapesOption
from anyshape.runtime.pool import default_threads


def compile(
    source: Any,
    example_inputs: Any = None,
    *,
    target: str = "cpu",
    threads: int | None = None,
    shapes: ShapesOption | None = None,
    strict: bool = False,
) -> Model:
    """Compiles a model once, for every shape that it accepts.

    `source` is an ONNX model (a path, bytes, a `ModelProto` or "hf://owner/repo/file.onnx"), an
    `ExportedProgram`, or an `nn.Module`, which alone needs `example_inputs`. `shapes` renames,
    fixes, bounds or frees the sizes of inputs. `strict` refuses a call in which axes of one name
    differ.
    """
    if _is_from_torch(source):
        from anyshape.api.torch_model import compile_torch

        return compile_torch(source, example_inputs, target, thread_count(threads), shapes, strict)
    return Model(source, target, thread_count(threads), shapes, strict)


def thread_count(threads: int | None) -> int:
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise Error(f"threads must be a positive integer or None, not {threads!r}")
    return int(threads or default_threads())


def _is_from_torch(source: Any) -> bool:
    """Whoever has a module has imported torch already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)
