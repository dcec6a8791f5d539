"""Provides programs through the disk cache. A hit imports no onnx and no pass."""

from __future__ import annotations

import mmap
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.api.provider import RECORDS, Interface, ProgramProvider, ProvidedProgram
from anyshape.api.variants import Variant
from anyshape.backends.base import Backend
from anyshape.compiler import Options
from anyshape.frontends.model_files import ModelFiles
from anyshape.frontends.source import Source
from anyshape.runtime.image import Array, Image
from anyshape.runtime.system.cores import default_threads
from anyshape.storage import cache
from anyshape.storage.checksums import checksum
from anyshape.storage.container import Writer
from anyshape.storage.encoding import Regions, bytes_of, decode, encode, is_storable

if TYPE_CHECKING:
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


class CachedProvider(ProgramProvider):
    """An entry holds the checksum of every file that its compilation read.

    Timestamps would not do: code depends on the values of weights, and timestamps can be kept.
    """

    source: OnnxSource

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
        # Another package's operator may change unseen.
        if is_storable(provided.image.layout) and not self.source.uses_extensions:
            self._store(variant, provided)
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
            span = entry.manifest["program"]
            interface, outline, image = decode(entry, span, RECORDS, self._bytes_of_file)
        except OSError:
            return None
        return interface, ProvidedProgram(outline, image, "cached")

    def _bytes_of_file(self, name: str) -> Any:
        assert self._files
        return np.frombuffer(self._files.read(name), np.uint8)

    def _store(self, variant: Variant, provided: ProvidedProgram) -> None:
        mappings: dict[str, mmap.mmap] = self._files.mappings if self._files else {}
        regions = Regions({name: np.frombuffer(data, np.uint8) for name, data in mappings.items()})
        if _copied_bytes(provided.image, regions) > _MOST_COPIED_BYTES:
            return

        def fill(writer: Writer) -> None:
            record = (self.interface, provided.outline, provided.image)
            writer.manifest["files"] = self._files.seal() if self._files else {}
            writer.manifest["program"] = encode(record, writer, regions)

        cache.store({self._key_of(variant): fill})


class KeyedProvider(ProgramProvider):
    """Caches the usual program of a source that `key` and the contents of `weights` identify."""

    def __init__(
        self,
        source: Source,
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
            outline, image = decode(entry, entry.manifest["program"], RECORDS, data.__getitem__)
            return ProvidedProgram(outline, image, "cached")
        provided, regions = super().program(variant), Regions(data)

        def fill(writer: Writer) -> None:
            writer.manifest["program"] = encode(provided[:2], writer, regions)

        image = provided.image
        if is_storable(image.layout) and _copied_bytes(image, regions) <= _MOST_COPIED_BYTES:
            cache.store({key: fill})
        return provided


def _copied_bytes(image: Image, regions: Regions) -> int:
    arrays = (image.layout.constants | image.layout.init_constants).values()
    return sum(array.nbytes for array in arrays if not regions.find(array))
