"""Arrays beside a protected page, so that reading or writing past them crashes."""

import ctypes
import mmap

import numpy as np

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def fenced(array: np.ndarray, at_end: bool = True) -> np.ndarray:
    """A copy that ends, or else begins, at a protected page."""
    page = mmap.PAGESIZE
    room = array.nbytes + -array.nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, page + room + page), np.uint8)
    for fence in (0, page + room):
        assert _mprotect(memory.ctypes.data + fence, page, 0) == 0
    start = page + room - array.nbytes if at_end else page
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy
