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


def _sources() -> Iterator[str]:
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        yield from (os.path.join(folder, n) for n in sorted(names) if n.endswith((".py", ".pyc")))


@functools.cache
def fingerprint() -> str:
    """A hash of LLVM's version and of every source file of the package, and so of the ABI."""
    import llvmlite
    from llvmlite import binding

    state = xxhash.xxh3_128(f"{llvmlite.__version__} {binding.llvm_version_info}".encode())
    sources = list(_sources())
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
        return not any(IMPORTED_AT <= os.stat(s).st_ctime <= now for s in _sources())
    except OSError:
        return False
