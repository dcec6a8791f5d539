"""Saved models: see docs/saved-models.md.

The graph and the weights are the model, and every release must read them. The compiled programs
only save time: a release uses them if it made them itself, and otherwise never looks inside.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anyshape import progress
from anyshape.api.provider import RECORDS, ProgramProvider, ProvidedProgram
from anyshape.api.variants import Variant
from anyshape.backends.base import Backend
from anyshape.backends.selection import backend_for
from anyshape.compiler import Options
from anyshape.errors import Error, ModelError, printable
from anyshape.frontends.source import Archive, NeedsValuesError, Source, restore
from anyshape.runtime.dtypes import dtype_named
from anyshape.runtime.image import Array
from anyshape.runtime.system.cores import default_threads
from anyshape.storage.container import Container, Span, Writer, writing
from anyshape.storage.encoding import Regions, bytes_of, decode, encode, is_storable
from anyshape.storage.fingerprint import fingerprint
from anyshape.target import TargetMachine

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, SyntaxError)


class Saving(NamedTuple):
    programs: int  # how many have their code in the file
    weight_bytes: int


def save(
    provider: ProgramProvider,
    path: str | os.PathLike[str],
    variants: Sequence[Variant] = (Variant(),),
    pinned_names: tuple[str, ...] = (),
) -> Saving:
    """Compiles from the very graph that is saved, which shows that the file is whole."""
    provider.check_unchanged()
    kind, graph, given = provider.source.archive()
    weights = {name: np.require(array, requirements="C") for name, array in given.items()}
    archive = Archive(kind, graph, weights)
    restored = ProgramProvider(lambda: restore(archive), provider.options, provider.backend)
    destination = Path(os.path.realpath(path))
    try:
        if destination.exists() and not destination.is_file():
            raise Error(f"cannot save to '{path}': it is not a regular file")
        with writing(destination, durable=True) as writer:
            compiled = _write_programs(writer, restored, Regions(weights), variants, pinned_names)
            with progress.stage("Writing the weights"):
                writer.manifest.update(
                    graph={"kind": kind, "span": writer.add(graph)},
                    weights=_write_weights(writer, weights),
                    options={
                        "target": provider.backend.name,
                        "shapes": provider.options.shapes,
                        "strict": provider.options.strict,
                        "skip_padding": provider.options.skip_padding,
                        "precision": provider.options.precision,
                    },
                    compiled=compiled,
                )
            provider.check_unchanged()  # the weights were mapped all this time
    except OSError as error:
        raise Error(f"cannot save to '{path}': {error.strerror or error}") from error
    size = sum(array.nbytes for array in weights.values())
    return Saving(compiled["programs"], size)


def _write_weights(writer: Writer, weights: dict[str, Array]) -> dict[str, Any]:
    spans: dict[tuple[int, int], Span] = {}  # tied weights share theirs
    entries = {}
    for name, array in weights.items():
        memory = array.ctypes.data, array.nbytes
        if memory not in spans:
            spans[memory] = writer.add(bytes_of(array))
        entries[name] = {"dtype": array.dtype.name, "shape": array.shape, "span": spans[memory]}
    return entries


def _write_programs(
    writer: Writer,
    provider: ProgramProvider,
    weights: Regions,
    variants: Iterable[Variant],
    pinned_names: tuple[str, ...],
) -> dict[str, Any]:
    backend = provider.backend
    programs: dict[Variant, Span] = {}
    for variant in variants:
        try:
            outline, image, _ = provider.program(variant)
        except NeedsValuesError as error:
            pinned_names = tuple(dict.fromkeys((*pinned_names, *error.names)))
            continue
        if is_storable(image.layout):
            programs[variant] = encode((outline, image), writer, weights)
    index = (provider.interface, pinned_names, programs)
    return {
        "compiler": fingerprint(),
        "target": [backend.target.triple, backend.target.cpu, sorted(backend.target.features)],
        "device": _device_name(backend),
        "programs": len(programs),
        "index": encode(index, writer, weights),
    }


class SavedProvider(ProgramProvider):
    def __init__(self, path: str | os.PathLike[str], backend: Backend | None) -> None:
        """`backend` defaults to that of the target that the model was saved for."""
        try:
            self._file = file = Container(Path(path), default_threads())
        except OSError as error:
            raise ModelError(f"cannot read '{path}': {error.strerror}") from None
        with self._following_manifest():
            if "graph" not in file.manifest:
                raise ModelError(f"'{path}' is an entry of the cache, not a saved model")
            saved = file.manifest["options"]
            options = Options.of(
                saved["shapes"],
                saved["strict"],
                saved.get("skip_padding"),
                saved.get("precision", "full"),
            )
            target = printable(str(saved["target"]))
        backend = backend or _backend_here(target)
        # No cycle, so that the file is unmapped as soon as the model goes.
        opener = functools.partial(SavedProvider._restore, weakref.proxy(self))
        super().__init__(opener, options, backend)
        self._programs: dict[Variant, Span] = {}
        with self._following_manifest():
            compiled = file.manifest.get("compiled")
            if compiled and _is_usable(compiled, backend):
                self.interface, self.pinned_names, self._programs = self._decode(compiled["index"])

    @contextlib.contextmanager
    def _following_manifest(self) -> Iterator[None]:
        """Reports a malformed manifest, which another program may have written and checksummed."""
        try:
            yield
        except Error:
            raise
        except _MALFORMED as error:
            raise ModelError(f"'{self._file.path}' is malformed: {error!r}") from error

    def _weight(self, name: str) -> Array:
        return np.frombuffer(self._file.blob(self._file.manifest["weights"][name]["span"]), "u1")

    def _decode(self, span: Span) -> Any:
        with self._following_manifest():
            return decode(self._file, span, RECORDS, self._weight)

    def _restore(self) -> Source:
        with self._following_manifest():
            graph = self._file.manifest["graph"]
            weights = {
                name: self._weight(name).view(dtype_named(entry["dtype"])).reshape(entry["shape"])
                for name, entry in self._file.manifest["weights"].items()
            }
            archive = Archive(str(graph["kind"]), bytes(self._file.blob(graph["span"])), weights)
        return restore(archive)

    def program(self, variant: Variant) -> ProvidedProgram:
        self.check_unchanged()
        if span := self._programs.get(variant):
            outline, image = self._decode(span)
            return ProvidedProgram(outline, image, "loaded")
        return super().program(variant)._replace(origin="rebuilt")

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def stored_variants(self) -> list[Variant]:
        return list(self._programs)


def _backend_here(saved_target: str) -> Backend:
    """A model for a CPU that this one cannot stand in for is rebuilt for this one."""
    try:
        backend = backend_for(saved_target)
        backend.check_runs_here()
    except Error as error:
        if saved_target.partition(":")[0] != "cpu":
            raise Error(f"{error}; load the model with target='cpu' to run it here") from error
        return backend_for("cpu")
    return backend


def _device_name(backend: Backend) -> str | None:
    return backend.target.device.name if backend.target.device else None


def _is_usable(compiled: dict[str, Any], backend: Backend) -> bool:
    """Whether this compiler made the code, of instructions that the target and this CPU have."""
    if compiled.get("compiler") != fingerprint() or compiled["device"] != _device_name(backend):
        return False
    triple, cpu, features = compiled["target"]
    made_for = TargetMachine(triple, cpu, frozenset(features))
    return made_for.runs_here and made_for.features <= backend.target.features
