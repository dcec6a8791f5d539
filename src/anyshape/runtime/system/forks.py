"""Makes `fork` wait for other threads' compilations.

A child has only the thread that forked. Whatever lock another thread held stays locked there: a
model's, LLVM's, or that of a module that it was importing.
"""

from __future__ import annotations

# These lock themselves for a fork. Hooks run latest first, so ours runs while they are still free.
import concurrent.futures.thread  # noqa: F401
import contextlib
import logging  # noqa: F401
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator

_MOST_SECONDS = 120  # in case a compilation waits for something that the forking thread holds

_changed = threading.Condition()
_depths: Counter[int] = Counter()  # by thread
_forking: dict[int, contextlib.ExitStack] = {}  # the locks that each forking thread holds


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    me = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: _depths[me] or _forking.keys() <= {me})
        _depths[me] += 1
    try:
        yield
    finally:
        with _changed:
            _depths[me] -= 1
            if not _depths[me]:
                del _depths[me]
                _changed.notify_all()


def _before() -> None:
    with _changed:
        held = _forking[threading.get_ident()] = contextlib.ExitStack()
        _changed.wait_for(lambda: _depths.keys() <= _forking.keys(), _MOST_SECONDS)
    # Any thread may be inside LLVM for a moment, to free a dropped model's code.
    if ffi := sys.modules.get("llvmlite.binding.ffi"):
        held.enter_context(ffi.lib._lock)


def _in_parent() -> None:
    _forking[threading.get_ident()].close()
    with _changed:
        del _forking[threading.get_ident()]
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    _forking[threading.get_ident()].close()
    _changed = threading.Condition()
    _forking.clear()
    for thread in _depths.keys() - {threading.get_ident()}:
        del _depths[thread]


if sys.platform != "win32":
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
