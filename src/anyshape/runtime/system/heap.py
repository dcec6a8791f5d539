"""Returns the C heap's free pages to the system."""

from __future__ import annotations

import contextlib
import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps what LLVM's threads have freed, where no later allocation would find it."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # other allocators need no asking
            ctypes.CDLL(None).malloc_trim(0)
