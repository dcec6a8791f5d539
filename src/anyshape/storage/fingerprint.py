"""The compiler's fingerprint. Stored code is only ever used by the very compiler that made it."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from anyshape.runtime import IMPORTED_AT

_PACKAGE = Path(__file__).parent.parent


def _sources(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """Entries and not paths: on Windows they come with their times, which are slow to ask for."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            yield entry
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry.path)


@functools.cache
def fingerprint() -> str:
    """A hash of LLVM's version and of every source file of the package, and so of the ABI."""
    import llvmlite
    from llvmlite import binding

    state = xxhash.xxh3_128(f"{llvmlite.__version__} {binding.llvm_version_info}".encode())
    sources = list(_sources(_PACKAGE)) if _PACKAGE.is_dir() else []
    if not sources:  # in an archive, say: a compiler that cannot be identified equals no other
        state.update(os.urandom(16))
    for source in sources:
        with open(source, "rb") as file:
            state.update(file.read() + b"\0")
    return state.hexdigest()


def is_compiler_intact() -> bool:
    """False once the package is edited or upgraded under this process, which then runs a mix."""
    now = time.time()
    try:
        # An installer may set a file's mtime back, and on Windows the ctime is that of creation.
        statuses = (source.stat() for source in _sources(_PACKAGE))
        times = (each for s in statuses for each in (s.st_ctime, s.st_mtime))
        return not any(IMPORTED_AT <= each <= now for each in times)
    except OSError:
        return False
