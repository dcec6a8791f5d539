"""Provides programs through the disk cache. A hit imports no onnx and no pass."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.api.provider import RECORDS, Interface, ProgramProvider, ProvidedProgram
from anyshape.api.variants import Variant
from anyshape.backends.base import Backend
from anyshape.compiler import Options
from anyshape.frontends.model_files import ModelFiles
from anyshape.runtime.image import Array
from anyshape.runtime.system.cores import default_threads
from anyshape.storage import cache
from anyshape.storage.checksums import checksum
from anyshape.storage.container import Container, Writer
from anyshape.storage.encoding import Regions, bytes_of, decode, encode, is_storable

if TYPE_CHECKING:
    from anyshape.frontends.aten.archive import AtenSource
    from anyshape.frontends.onnx import OnnxSource

# An entry refers to weights in the model's own files. Others it must copy, which takes time.
_MOST_COPIED_BYTES = 32 << 20


def onnx_provider(given: Any, options: Options, backend: Backend) -> ProgramProvider:
    if isinstance(given, str | os.PathLike):
        given = ModelFiles(os.fspath(given))
        can_identify = os.path.isfile(given.path)
    else:
        given = bytes(given) if isinstance(given, bytearray | memoryview) else given
        can_identify = isinstance(given, bytes) and len(given) <= _MOST_COPIED_BYTES
    if can_identify and backend.code_key and cache.size_limit():
        return CachedProvider(given, options, backend)
    source = _open(given)  # now, so that the given bytes are not kept as well
    return ProgramProvider(lambda: source, options, backend)


def _open(given: Any) -> OnnxSource:
    from anyshape.frontends.onnx import OnnxSource

    return OnnxSource(given)


class _CachingProvider(ProgramProvider):
    """An entry refers to arrays that lie in named buffers, which its reader has too."""

    source: OnnxSource | AtenSource

    def _store(
        self, key: str, provided: ProvidedProgram, buffers: Mapping[str, Array], **notes: Any
    ) -> None:
        """`notes` go into the entry's manifest."""
        layout, regions = provided.image.layout, Regions(buffers)
        # Another package's operator may change unseen.
        if not is_storable(layout) or self.source.uses_extensions:
            return
        arrays = (layout.constants | layout.init_constants).values()
        if sum(array.nbytes for array in arrays if not regions.find(array)) > _MOST_COPIED_BYTES:
            return

        def fill(writer: Writer) -> None:
            record = (self.interface, provided.outline, provided.image)
            writer.manifest.update(notes, program=encode(record, writer, regions))

        cache.store({key: fill})


def _decoded(entry: Container, buffer: Callable[[str], Any]) -> tuple[Interface, ProvidedProgram]:
    interface, outline, image = decode(entry, entry.manifest["program"], RECORDS, buffer)
    return interface, ProvidedProgram(outline, image, "cached")


class CachedProvider(_CachingProvider):
    """An entry holds the checksum of every file that its compilation read.

    Timestamps would not do: code depends on the values of weights, and timestamps can be kept.
    """

    def __init__(self, given: ModelFiles | bytes, options: Options, backend: Backend) -> None:
        super().__init__(lambda: _open(given), options, backend)
        self._files = given if isinstance(given, ModelFiles) else None
        identity = given.path if isinstance(given, ModelFiles) else checksum(given)
        self._key = repr((identity, options, backend.code_key))
        self._usual: ProvidedProgram | None = None
        if found := self._fetch(Variant()):
            self.interface, self._usual = found
        elif self._files:
            self._files.forget()  # a stale entry may name files that the model no longer has

    def program(self, variant: Variant) -> ProvidedProgram:
        if variant == Variant():
            usual, self._usual = self._usual, None  # its weights are not to stay mapped
            if usual:
                return usual
        elif variant.pinned:  # there is no end to them
            return super().program(variant)
        elif found := self._fetch(variant):
            self.check_unchanged()
            return found[1]
        provided = super().program(variant)
        mappings = self._files.mappings if self._files else {}
        buffers = {name: np.frombuffer(data, np.uint8) for name, data in mappings.items()}
        with contextlib.suppress(OSError):  # a file has gone, so no entry could be used
            checksums = self._files.seal() if self._files else {}
            self._store(self._key_of(variant), provided, buffers, files=checksums)
        return provided

    def check_unchanged(self) -> None:
        if self._files:
            self._files.check_unchanged()

    def _key_of(self, variant: Variant) -> str:
        return f"{self._key} {variant.general} {sorted(variant.overridden)} {sorted(variant.ones)}"

    def _fetch(self, variant: Variant) -> tuple[Interface, ProvidedProgram] | None:
        entry = cache.fetch(self._key_of(variant))
        if entry is None:
            return None
        try:
            for name, expected in entry.manifest["files"].items():
                if not self._files or self._files.checksum(name) != expected:
                    return None
            return _decoded(entry, self._bytes_of_file)
        except OSError:
            return None

    def _bytes_of_file(self, name: str) -> Any:
        assert self._files
        return np.frombuffer(self._files.read(name), np.uint8)


class KeyedProvider(_CachingProvider):
    """Caches the usual program of a source that `key` and the contents of `weights` identify."""

    def __init__(
        self,
        source: AtenSource,
        key: str,
        weights: Mapping[str, Array],
        options: Options,
        backend: Backend,
    ) -> None:
        super().__init__(lambda: source, options, backend)
        self._key, self._weights = key, weights

    def program(self, variant: Variant) -> ProvidedProgram:
        if variant != Variant() or not cache.size_limit():
            return super().program(variant)
        data = {name: bytes_of(array) for name, array in self._weights.items()}
        sums = [checksum(each.data, threads=default_threads()) for each in data.values()]
        key = repr((self._key, sums, self.options, self.backend.code_key))
        if entry := cache.fetch(key):
            return _decoded(entry, data.__getitem__)[1]
        provided = super().program(variant)
        self._store(key, provided, data)
        return provided
