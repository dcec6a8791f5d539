"""The memory retention policy: how long a program keeps the arenas of its large calls.

Fresh pages cost several times more than filling them, so memory is kept while large calls go on.
A lone large call must not hold it for ever. So the memory is freed at the first small call or
idle second; and if large calls come back, it is kept for twice the longest pause between them.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

ALWAYS_KEPT_BYTES = 32 << 20
_SMALL_BY = 3  # a call is small if it needs this many bits less than the largest did
_FIRST_SECONDS = 1.0
# Calls that are further apart than this are no pattern.
_MOST_CALLS, _MOST_SECONDS = 1024, 60.0


@dataclass
class _Rhythm:
    """The latest call of about one size, and the longest pauses between such calls."""

    call: int
    time: float
    calls: int = 0
    seconds: float = 0.0

    def note(self, call: int, now: float) -> None:
        calls, seconds = call - self.call, now - self.time
        self.calls = max(self.calls, calls) if calls <= _MOST_CALLS else 0
        self.seconds = max(self.seconds, seconds) if seconds <= _MOST_SECONDS else 0.0
        self.call, self.time = call, now


class Retention:
    """Threads may race here: at worst, memory goes a little early or late."""

    def __init__(self, give_back: Callable[[], None]) -> None:
        self.is_watching = False  # most models never allocate enough, and pay nothing
        self._give_back = weakref.WeakMethod(give_back)
        self._timer: threading.Thread | None = None
        self._rhythms: dict[int, _Rhythm] = {}  # by the bit length of the size
        self._calls = 0
        self._start_over()

    def _start_over(self) -> None:
        self._allocated = self._most_bits = self._until_call = 0
        self._until_time = 0.0

    def note_allocation(self, size: int) -> None:
        self._allocated += size
        self.is_watching |= self._allocated > ALWAYS_KEPT_BYTES

    def note_call(self, largest: int) -> None:
        """Notes a call's largest block, in bytes. Call it after each call while `is_watching`."""
        self._calls += 1
        call, now, bits = self._calls, time.monotonic(), largest.bit_length()
        rhythm = self._rhythms.get(bits) or self._rhythms.setdefault(bits, _Rhythm(call, now))
        rhythm.note(call, now)
        if bits <= self._most_bits - _SMALL_BY:
            if call > self._until_call:
                self._release()
            return
        if bits >= self._most_bits + _SMALL_BY:  # what was kept for smaller calls is no reason
            self._until_call, self._until_time = 0, 0.0
        self._most_bits = max(self._most_bits, bits)
        self._until_call = max(self._until_call, call + 2 * rhythm.calls)
        self._until_time = max(self._until_time, now + _FIRST_SECONDS + 2 * rhythm.seconds)
        if self._allocated > ALWAYS_KEPT_BYTES and not (self._timer and self._timer.is_alive()):
            self._timer = threading.Thread(target=self._expire, name="anyshape-memory", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread is to be had
                self._timer.start()

    def _expire(self) -> None:
        while self._allocated > ALWAYS_KEPT_BYTES and self._give_back():
            if (left := self._until_time - time.monotonic()) > 0:
                time.sleep(min(left, _FIRST_SECONDS))
            else:
                self._release()

    def _release(self) -> None:
        if self._allocated > ALWAYS_KEPT_BYTES and (give_back := self._give_back()):
            self._start_over()
            give_back()
