"""The clocks that generated code reads. They follow its triple: code may be for another system."""

from __future__ import annotations

from typing import NamedTuple


class PosixClock(NamedTuple):
    number: int  # for `clock_gettime`


class Counter(NamedTuple):
    """Functions that each write an int64 to a pointer."""

    ticks: str
    ticks_per_second: str | int


def clock_of(triple: str, is_precise: bool) -> PosixClock | Counter:
    """A monotonic clock. Reading one that is not precise takes a few nanoseconds."""
    if "windows" in triple:
        if is_precise:
            return Counter("QueryPerformanceCounter", "QueryPerformanceFrequency")
        return Counter("QueryUnbiasedInterruptTime", 10**7)
    # 6 is Linux's CLOCK_MONOTONIC_COARSE, and the CLOCK_MONOTONIC of macOS.
    return PosixClock(1 if is_precise and "linux" in triple else 6)
