"""The container format: a checksummed file of aligned blobs with a JSON manifest.

Saved models and the entries of the cache are both such files. See docs/saved-models.md.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from anyshape.errors import ChangedFileError, ModelError
from anyshape.runtime.abi import ALIGNMENT
from anyshape.runtime.system import files
from anyshape.storage.checksums import checksum
from anyshape.storage.file_types import SIGNATURE_BYTES, describe_file

FORMAT = 1
MAGIC = b"\x89ANYSHAPE\r\n\x1a"
UNFINISHED_SUFFIX = ".unfinished"
# A mapped file must not be overwritten while it is in use, so a small one is copied instead.
SMALLEST_MAPPED_FILE = 16 << 20

_SEAL = struct.Struct("<12sI16s")  # magic, format, and the checksum of all that follows
_EXTENT = struct.Struct("<QQ")  # where the manifest starts, and where it and the file end
_HEADER_BYTES = 64

Span = tuple[int, int]  # a blob's offset and length


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self.manifest: dict[str, Any] = {}
        self._file = file
        file.write(bytes(_HEADER_BYTES))

    def add(self, data: Any) -> Span:
        """Appends the bytes of a contiguous buffer."""
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        return self._file.tell(), self._file.write(data)

    def seal(self) -> None:
        file = self._file
        start, length = self.add(json.dumps(self.manifest).encode())
        file.seek(_SEAL.size)
        file.write(_EXTENT.pack(start, start + length))
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as written:
            seal = _SEAL.pack(MAGIC, FORMAT, checksum(written, _SEAL.size))
        file.seek(0)
        file.write(seal)
        file.flush()


@contextlib.contextmanager
def writing(path: Path, durable: bool) -> Iterator[Writer]:
    with writing_atomically(path, durable) as file:
        writer = Writer(file)
        yield writer
        writer.seal()


@contextlib.contextmanager
def writing_atomically(path: Path, durable: bool) -> Iterator[BinaryIO]:
    """A failure leaves the old file, and whoever has that open keeps it."""
    draft = path.with_name(f"{path.name[:48]}.{os.urandom(6).hex()}{UNFINISHED_SUFFIX}")
    try:
        with draft.open("x+b") as file:
            with contextlib.suppress(FileNotFoundError):  # a private file is private meanwhile too
                draft.chmod(path.stat().st_mode)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        files.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def is_container(path: str | os.PathLike[str]) -> bool:
    try:
        if not os.path.isfile(path):  # reading from a pipe would use it up
            return False
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, ValueError):
        return False


class Container:
    """A file whose checksum has been verified. Raises `ModelError` or `OSError`."""

    def __init__(self, path: Path, threads: int = 1) -> None:
        self.path = path
        self._descriptor: int | None = None
        data: bytes | mmap.mmap
        with files.open_shared(path) as file:
            self._status, self.is_trusted = os.fstat(file.fileno()), files.is_trusted(file.fileno())
            if self._status.st_size < SMALLEST_MAPPED_FILE:
                data = file.read()
            else:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
        start = self._verify(data, threads)
        self.data, self._seal = memoryview(data), data[: _SEAL.size]
        try:
            self.manifest: dict[str, Any] = json.loads(data[start:])
        except (ValueError, RecursionError):
            raise ModelError(f"'{path}' is damaged: its manifest is not JSON") from None

    def _verify(self, data: bytes | mmap.mmap, threads: int) -> int:
        path = self.path
        if not MAGIC.startswith(data[: len(MAGIC)]):
            kind = describe_file(data[:SIGNATURE_BYTES])
            reason = f": {kind}" if kind else ", or its start is damaged"
            raise ModelError(f"'{path}' is not a saved anyshape model{reason}")
        if len(data) < _HEADER_BYTES:
            raise ModelError(f"'{path}' is truncated: it has only {len(data)} bytes")
        _, version, expected = _SEAL.unpack_from(data)
        if version > FORMAT:
            raise ModelError(
                f"'{path}' has format {version}, which is newer than this release's {FORMAT}: "
                "upgrade anyshape"
            )
        start, end = _EXTENT.unpack_from(data, _SEAL.size)
        if len(data) < end:
            raise ModelError(f"'{path}' is truncated: it has {len(data):,} of {end:,} bytes")
        if version < 1 or checksum(data, _SEAL.size, threads) != expected:
            raise ModelError(f"'{path}' is damaged: its contents do not match its checksum")
        return int(start)

    def blob(self, span: Span) -> memoryview:
        offset, length = span
        if not 0 <= offset <= offset + length <= len(self.data):
            raise ModelError(f"'{self.path}' is damaged: a part of it lies beyond its end")
        return self.data[offset : offset + length]

    def check_unchanged(self) -> None:
        """Replacing or removing a mapped file is harmless, but writing into it is not."""
        if self._descriptor is not None:
            now, then = os.fstat(self._descriptor), self._status
            is_written = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
            if is_written or self.data[: _SEAL.size] != self._seal:  # `cp -p` may keep the time
                raise ChangedFileError(f"'{self.path}' has changed since it was opened")
