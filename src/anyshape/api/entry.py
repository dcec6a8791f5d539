"""The entry points: `compile` and `load`."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any

from anyshape.api.model import Model, provider_of
from anyshape.api.provider import ProgramProvider
from anyshape.api.saved import SavedProvider
from anyshape.backends.base import Backend
from anyshape.backends.selection import backend_for
from anyshape.compiler import Options
from anyshape.errors import ModelError
from anyshape.frontends.source import ShapesOption
from anyshape.runtime.system import forks
from anyshape.runtime.system.cores import thread_count


@forks.held_off()
def compile(
    source: Any,
    example_inputs: Any = None,
    *,
    target: str = "cpu",
    threads: int | None = None,
    shapes: ShapesOption | None = None,
    strict: bool = False,
    precision: str = "full",
    frozen: bool = False,
    skip_padding: str | None = None,
) -> Model:
    """Compiles a model once, for every shape that it accepts.

    `source` is an ONNX model (a path, bytes, a `ModelProto` or "hf://owner/repo/file.onnx"), an
    `ExportedProgram` or its ".pt2" file, or an `nn.Module`, which alone needs `example_inputs`.
    `shapes` renames, fixes, bounds or frees the sizes of inputs. `strict` refuses a call in which
    axes of one name differ. A module's weights are read in place, unless `frozen`, which packs a
    copy of them, as does a `precision` of "half", "int8" or "int4". Those multiply faster and less
    exactly. `skip_padding` names a mask: where it is 0, outputs are zeros and cost nothing.
    """
    if _is_from_torch(source):
        _require_torch(source)
        from anyshape.pytorch.compiled_graph import TorchOptions
        from anyshape.pytorch.model import TorchModel
        from anyshape.pytorch.subject import Subject

        chosen = TorchOptions(
            frozen, thread_count(threads), target, shapes, skip_padding, precision
        )
        return TorchModel(Subject(source, example_inputs, chosen))
    options = Options.of(shapes, strict, skip_padding, precision)
    return Model(source, target, thread_count(threads), options)


@forks.held_off()
def load(
    path: str | os.PathLike[str], *, target: str | None = None, threads: int | None = None
) -> Model:
    """Opens what `Model.save` wrote. The file holds native code, so it must be trusted.

    Code that this CPU or this release cannot use is rebuilt, as is code for another `target`.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"a saved model is given by its path, not as {type(path).__name__}")
    provider = SavedProvider(path, backend_for(target) if target else None)
    return Model(provider, provider.backend, thread_count(threads))


@forks.held_off()
def compile_flat(
    source: Any, target: str | Backend, threads: int | None, options: Options
) -> Model:
    """A model of named arrays, also where `compile` would give one that is called as a module."""
    count = thread_count(threads)
    return Model(open_provider(source, target, options), target, count)


def open_provider(source: Any, target: str | Backend, options: Options) -> ProgramProvider:
    """Opens any source that needs no example inputs, for tools that need not run it."""
    if not _is_from_torch(source):
        return provider_of(source, target, options)
    _require_torch(source)
    from anyshape.pytorch.compiled_graph import TorchOptions
    from anyshape.pytorch.subject import Subject

    chosen = TorchOptions(True, None, None, options.shapes, options.skip_padding, options.precision)
    traced = Subject(source, None, chosen).provider(is_saved=True)
    return provider_of(traced.source, target, traced.options)


def _require_torch(source: Any) -> None:
    if "torch" not in sys.modules and not importlib.util.find_spec("torch"):
        raise ModelError(f"reading '{source}' needs torch, which is not installed")


def _is_from_torch(source: Any) -> bool:
    """Never imports torch: whoever has a module has done so already."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).endswith(".pt2")
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)
