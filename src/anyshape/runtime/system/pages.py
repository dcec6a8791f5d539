"""Memory straight from the system."""

from __future__ import annotations

import contextlib
import mmap
import sys


def map_private(size: int) -> mmap.mmap:
    """Zeroed pages that no forked child shares. They are huge where the system has such."""
    if sys.platform == "win32":  # copy-on-write would commit each page twice
        return mmap.mmap(-1, size)
    region = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    return region


def drop_pages(mapping: mmap.mmap, *span: int) -> None:
    """Frees a read-only file's pages, which can be read again. `span` is a start and a length."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED, *span)
