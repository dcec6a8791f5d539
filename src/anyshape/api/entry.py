"""The ways to get a model."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any

import numpy as np

from anyshape.api.backend import backend_for
from anyshape.api.model import Model, supply_of
from anyshape.api.saved import SavedSupply
from anyshape.api.supply import Supply
from anyshape.api.variants import Options
from anyshape.errors import Error, ModelError
from anyshape.frontends.source import ShapesOption
from anyshape.runtime import forks
from anyshape.runtime.abi import MOST_THREADS
from anyshape.runtime.pool import default_threads


@forks.held_off()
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
    `ExportedProgram` or its ".pt2" file, or an `nn.Module`, which alone needs `example_inputs`.
    `shapes` renames, fixes, bounds or frees the sizes of inputs. `strict` refuses a call in which
    axes of one name differ.
    """
    if _is_from_torch(source):
        _require_torch(source)
        from anyshape.api.torch_model import compile_torch

        return compile_torch(source, example_inputs, target, thread_count(threads), shapes, strict)
    return Model(source, target, thread_count(threads), shapes, strict)


@forks.held_off()
def load(
    path: str | os.PathLike[str], *, target: str | None = None, threads: int | None = None
) -> Model:
    """Opens what `Model.save` wrote. The file holds native code, so it must be trusted.

    Code that this CPU or this release cannot use is rebuilt, as is code for another `target`.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"a saved model is given by its path, not as {type(path).__name__}")
    supply = SavedSupply(path, backend_for(target) if target else None)
    return Model(supply, supply.backend, thread_count(threads), *supply.options)


def open_supply(source: str, target: str, options: Options) -> Supply:
    """The programs of a model in any kind of file, for tools that need not run them."""
    if not _is_from_torch(source):
        return supply_of(source, target, options)
    _require_torch(source)
    from anyshape.frontends.torch.capture.exported import read_exported, trace_of

    trace = trace_of(read_exported(source))
    return Supply(trace.source, options._replace(strict=True), backend_for(target))


def thread_count(threads: int | None) -> int:
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise Error(f"threads must be a positive integer or None, not {threads!r}")
    return min(int(threads or default_threads()), MOST_THREADS)


def _require_torch(source: Any) -> None:
    if "torch" not in sys.modules and not importlib.util.find_spec("torch"):
        raise ModelError(f"reading '{source}' needs torch, which is not installed")


def _is_from_torch(source: Any) -> bool:
    """Whoever has a module has imported torch already."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).endswith(".pt2")
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)
