"""Dirty-page tracking: asks Linux whether pages have been written, without reading them.

Since version 6.7, a userfaultfd can write-protect pages *asynchronously*: the first write to such
a page takes a minor fault, which lifts the protection and goes on. Nothing else changes for the
writer. The pagemap then tells which pages have lost their protection.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import platform
import resource
import struct
import sys
import weakref
from collections.abc import Sequence

# From <linux/userfaultfd.h> and <linux/fs.h>.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API_VERSION, _WP_UNPOPULATED, _WP_ASYNC = 1, 0xAA, 1 << 13, 1 << 15
_API, _REGISTER, _UNREGISTER, _WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_PAGEMAP_SCAN, _SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2

_found_region = (ctypes.c_uint64 * 3)()
_spans: weakref.WeakValueDictionary[tuple[int, int], _Span] = weakref.WeakValueDictionary()
_releases = 0


@functools.cache
def _descriptors() -> tuple[int, int] | None:
    """The userfaultfd and the pagemap. Older kernels and many containers have neither."""
    if sys.platform != "linux" or platform.machine() not in _USERFAULTFD:
        return None
    flags = os.O_CLOEXEC | _USER_MODE_ONLY
    if (faults := ctypes.CDLL(None).syscall(_USERFAULTFD[platform.machine()], flags)) < 0:
        return None
    try:
        _control(faults, _API, _API_VERSION, _WP_ASYNC | _WP_UNPOPULATED, 0)
        return faults, os.open("/proc/self/pagemap", os.O_RDONLY)
    except OSError:
        os.close(faults)
        return None


def _control(descriptor: int, request: int, *fields: int) -> int:
    packed = bytearray(struct.pack(f"{len(fields)}Q", *fields))
    result: int = fcntl.ioctl(descriptor, request, packed)
    return result


def _protect(start: int, end: int) -> bool:
    if descriptors := _descriptors():
        with contextlib.suppress(OSError):
            _control(descriptors[0], _REGISTER, start, end - start, _REGISTER_MODE_WP, 0)
            _control(descriptors[0], _WRITEPROTECT, start, end - start, _WRITEPROTECT_MODE_WP)
            return True
    return False


def _release(start: int, end: int) -> None:
    global _releases
    if descriptors := _descriptors():
        with contextlib.suppress(OSError):  # they may be unmapped by now
            _control(descriptors[0], _UNREGISTER, start, end - start)
    _releases += 1


class _Span:
    """Protected pages. All who watch them share it, so that none hides a write from another."""

    def __init__(self, start: int, end: int) -> None:
        self._bounds, self._is_written = (start, end), False
        self._release = weakref.finalize(self, _release, start, end)

    def is_written(self) -> bool:
        if not self._is_written and self._scan():
            self._is_written = True
            _spans.pop(self._bounds, None)
            self._release()
        return self._is_written

    def _scan(self) -> bool:
        """Pages that are no longer registered count as written."""
        if not (descriptors := _descriptors()):
            return True
        results = (ctypes.addressof(_found_region), 1, 1)  # one region of one page is enough
        categories = (0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN)
        fields = (12 * 8, _SCAN_CHECK_WPASYNC, *self._bounds, 0, *results, *categories)
        try:
            return _control(descriptors[1], _PAGEMAP_SCAN, *fields) > 0
        except OSError:
            return True


def _note_writes() -> None:
    for span in list(_spans.values()):
        span.is_written()


class PageWatch:
    """Watches ranges of addresses. `covered` has the watched part of each range, or None."""

    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        _note_writes()  # before any page is protected anew
        self._spans: list[_Span] = []
        self.covered = [self._cover(start, end) for start, end in ranges]
        self._events = -1

    def _cover(self, start: int, end: int) -> tuple[int, int] | None:
        bounds = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if (span := _spans.get(bounds)) is None:
            if bounds[0] >= bounds[1] or not _protect(*bounds):
                return None
            span = _spans[bounds] = _Span(*bounds)
        self._spans.append(span)
        return bounds

    def has_changed(self) -> bool:
        if not self._spans:
            return False
        # A write to a protected page is a fault. So without one, there is nothing to look for.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        if (events := usage.ru_minflt + usage.ru_majflt + _releases) != self._events:
            if any(map(_Span.is_written, self._spans)):
                return True
            self._events = events
        return False


def _in_child() -> None:
    """A child inherits the pages without their protection, and descriptors of its parent's."""
    global _releases
    if _descriptors.cache_info().currsize:
        for descriptor in _descriptors() or ():
            os.close(descriptor)
        _descriptors.cache_clear()
    for bounds in list(_spans):
        _protect(*bounds)
    _releases += 1 << 48  # its count of faults starts again


os.register_at_fork(before=_note_writes, after_in_child=_in_child)
