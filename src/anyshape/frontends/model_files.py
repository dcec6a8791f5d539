"""Finds and memory-maps a model's files, on disk or on the Hugging Face Hub, for any front end."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from anyshape.errors import ChangedFileError, ModelError
from anyshape.runtime.system.cores import default_threads
from anyshape.runtime.system.files import open_shared
from anyshape.storage.checksums import checksum


class ModelFiles:
    """A model's file and those beside it. One that changes after its first use is refused."""

    def __init__(self, address: str) -> None:
        """`address` is a path or `hf://owner/repo[@revision]/file`. Links are not resolved."""
        self._remote = None
        if address.startswith("hf://"):
            from anyshape.frontends.hub import HubFile

            self._remote = HubFile(address)
        self.path = self._remote.path if self._remote else Path(address).absolute()
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._checksums: dict[str, str] = {}
        self._mappings = weakref.WeakValueDictionary[str, mmap.mmap]()

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads the files beside a model on the Hub."""
        if self._remote:
            for name in set(names) - {self.path.name}:
                self._remote.fetch_beside(name)

    @property
    def used(self) -> list[str]:
        return list(self._stamps)

    @property
    def mappings(self) -> dict[str, mmap.mmap]:
        """The memory maps that are still in use, by file name."""
        return dict(self._mappings)

    def read(self, name: str) -> bytes | mmap.mmap:
        """The contents of a file, mapped if it can be. Raises OSError."""
        if name != self.path.name:
            self._check_beside(name)
        with open_shared(self.path.parent / name) as file:
            status = os.fstat(file.fileno())
            if not status.st_size:  # empty, or a pipe
                return file.read()
            self._note(name, status)
            mapping = self._mappings.get(name)
            if mapping is None:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._mappings[name] = mapping
            return mapping

    def _check_beside(self, name: str) -> None:
        """Refuses a missing file, or a symbolic link that leaves the model's folder.

        A link may lead to where the model's own link does, or into the Hub cache's blobs.
        """
        real = Path(os.path.realpath(self.path.parent / name))
        folder = Path(os.path.realpath(self.path.parent))
        homes = [folder, Path(os.path.realpath(self.path)).parent]
        homes += [above / "blobs" for above in folder.parents]
        if not any(map(real.is_relative_to, homes)):
            raise OSError(f"'{name}' is a link to '{real}', which is outside the model's folder")
        if not real.exists():
            raise OSError(f"its external data file '{self.path.parent / name}' is missing")
        if not real.is_file():
            raise OSError(f"its external data '{name}' is not a regular file")

    def checksum(self, name: str) -> str:
        """The checksum that a file had when that was first asked for. Raises OSError."""
        if name not in self._checksums:
            self._checksums[name] = self._present_checksum(name)
        return self._checksums[name]

    def seal(self) -> dict[str, str]:
        """Takes the checksums of the files read so far, since a write may keep a file's time."""
        return {name: self.checksum(name) for name in self.used}

    def _present_checksum(self, name: str) -> str:
        return checksum(self.read(name), threads=default_threads()).hex()

    def check_unchanged(self) -> None:
        for name in self.used:
            try:
                self._note(name, (self.path.parent / name).stat())
                if name in self._checksums and self._checksums[name] != self._present_checksum(
                    name
                ):
                    raise self._changed(name)
            except OSError as error:
                raise ModelError(f"cannot read '{error.filename}': {error.strerror}") from None

    def _note(self, name: str, status: os.stat_result) -> None:
        stamp = status.st_ino, status.st_size, status.st_mtime_ns
        if self._stamps.setdefault(name, stamp) != stamp:
            raise self._changed(name)

    def _changed(self, name: str) -> ChangedFileError:
        return ChangedFileError(f"'{self.path.parent / name}' has changed since it was opened")

    def forget(self) -> None:
        self._stamps.clear()
        self._checksums.clear()
        self._mappings.clear()
