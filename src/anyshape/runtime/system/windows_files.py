"""`files.py` on Windows, where a file that `open` has opened can be neither renamed nor removed."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import contextlib
import ctypes
import errno
import msvcrt
import os
from ctypes import byref
from ctypes.wintypes import DWORD, HANDLE, LPVOID
from pathlib import Path
from typing import BinaryIO

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = HANDLE
_security = ctypes.WinDLL("advapi32")

_GENERIC_READ = DWORD(0x80000000)
_SHARE_READ_WRITE_DELETE = 7
_OPEN_EXISTING = 3
_IGNORE_MERGE_ERRORS = 2
_FILE_OBJECT = _OWNER_INFORMATION = 1
_OWN_TOKEN, _USER = HANDLE(-4), 1
_ADMINISTRATORS = 26


def _last_error(path: Path) -> OSError:
    error = ctypes.WinError(ctypes.get_last_error())
    if isinstance(error, FileNotFoundError):  # as every system words it
        error.strerror = os.strerror(errno.ENOENT)
    error.filename = str(path)
    return error


def open_shared(path: Path) -> BinaryIO:
    if "\0" in str(path):  # as `open` does; Windows would end the name there
        raise ValueError("embedded null character")
    handle = _kernel.CreateFileW(
        str(path), _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None
    )
    if handle == HANDLE(-1).value:
        raise _last_error(path)
    return open(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb")


def replace(draft: Path, path: Path) -> None:
    """An open file cannot be overwritten, so it is moved aside. The new one gets its ACL."""
    if not path.exists():
        draft.replace(path)
        return
    old = draft.with_stem(f"{draft.stem}_old")
    if not _kernel.ReplaceFileW(str(path), str(draft), str(old), _IGNORE_MERGE_ERRORS, None, None):
        error = _last_error(path)
        with contextlib.suppress(OSError):  # it may have failed between its two renames
            old.rename(path)
        raise error
    with contextlib.suppress(OSError):  # unlike `unlink`, this waits for the last mapping to go
        os.close(os.open(old, os.O_RDONLY | os.O_TEMPORARY))


def is_trusted(descriptor: int) -> bool:
    handle, owner, held = HANDLE(msvcrt.get_osfhandle(descriptor)), LPVOID(), LPVOID()
    user = (LPVOID * 16)()  # the address of the user's SID, and room for that
    _security.GetTokenInformation(_OWN_TOKEN, _USER, user, ctypes.sizeof(user), byref(DWORD()))
    _security.GetSecurityInfo(
        handle, _FILE_OBJECT, _OWNER_INFORMATION, byref(owner), None, None, None, byref(held)
    )
    try:
        return bool(owner and user[0]) and bool(
            _security.EqualSid(owner, LPVOID(user[0]))
            or _security.IsWellKnownSid(owner, _ADMINISTRATORS)
        )
    finally:
        _kernel.LocalFree(held)
