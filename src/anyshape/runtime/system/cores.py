"""How many cores this process may use, and so how many threads a model gets."""

from __future__ import annotations

import contextlib
import math
import os

import numpy as np

from anyshape.errors import Error
from anyshape.runtime.abi import MOST_THREADS
from anyshape.runtime.system import cgroups

# In versions 2 and 1 of cgroups: the controller, and the files of its quota and its period.
_QUOTA_FILES = (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]))


def default_threads() -> int:
    """The cores that this process may use, within its affinity and its cgroup's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for controller, files in _QUOTA_FILES:
        for group in cgroups.folders(controller):
            with contextlib.suppress(OSError, ValueError):  # no such file, or no quota
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return min(cores, MOST_THREADS)


def thread_count(threads: int | None) -> int:
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise Error(f"threads must be a positive integer or None, not {threads!r}")
    return min(int(threads or default_threads()), MOST_THREADS)
