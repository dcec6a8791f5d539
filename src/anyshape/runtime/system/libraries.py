"""The system's libraries, as far as generated code and the runtime call them."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

# Kernels call some of these, and LLVM calls the rest where a CPU lacks an instruction.
_MATH = [
    f"{name}{suffix}"
    for name in "ceil cos floor fma fmod pow rint sin tan trunc".split()
    for suffix in ("", "f")
]

if sys.platform == "win32":
    CUDA_DRIVER = "nvcuda.dll"
    yield_thread = ctypes.WinDLL("kernel32").SwitchToThread
else:
    CUDA_DRIVER = "libcuda.so.1"
    yield_thread = ctypes.CDLL(None).sched_yield


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def symbols() -> dict[str, int]:
    """The functions that the linker's own search of the process would miss or mistake."""
    found = {"Py_IsInitialized": ctypes.pythonapi.Py_IsInitialized}
    if sys.platform == "win32":
        # ntdll and the old msvcrt export the same names, for slower or less exact functions.
        runtime = ctypes.CDLL("ucrtbase")
        found |= {name: runtime[name] for name in ("memcpy", "memmove", "memset", *_MATH)}
        found["probe_stack"] = ctypes.WinDLL("ntdll")["__chkstk"]
    return {name: address_of(function) for name, function in found.items()}
