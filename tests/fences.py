"""Arrays beside a protected page, so that reading or writing past them crashes."""

import ctypes
import mmap
import sys

import numpy as np


def protect_page(address: int) -> None:
    span = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*span, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(*span, 0) == 0


def fenced(array: np.ndarray, at_end: bool = True) -> np.ndarray:
    """A copy that ends, or else begins, at a protected page."""
    page = mmap.PAGESIZE
    room = array.nbytes + -array.nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, page + room + page), np.uint8)
    for fence in (0, page + room):
        protect_page(memory.ctypes.data + fence)
    start = page + room - array.nbytes if at_end else page
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy
