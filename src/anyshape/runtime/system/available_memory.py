"""Checks how much more memory this process can really use, despite overcommit.

Linux grants mappings that it cannot back, and kills the process when they are touched.
"""

from __future__ import annotations

import contextlib
import math
import re
from pathlib import Path

from anyshape.runtime.system import cgroups

_PROC = Path("/proc")
_SMALLEST_CHECKED = 64 << 20  # asking means reading several files
# In versions 2 and 1: the controller, the files of its limit and its use, and its page cache.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def require_room(size: int, promised: int = 0) -> None:
    """Raises MemoryError unless `size` more bytes fit beside `promised`, which may be untouched."""
    if size < _SMALLEST_CHECKED:
        return
    resident = _numbers(_PROC / "self/status").get("RssAnon", 0) * 1024
    if size + max(promised - resident, 0) > _available():
        raise MemoryError(f"cannot allocate {size:,} bytes")


def _available() -> float:
    system = _numbers(_PROC / "meminfo")
    swap = system.get("SwapFree", 0) * 1024
    room = system.get("MemAvailable", math.inf) * 1024
    for controller, limit, used, cache in _CGROUP_FILES:
        for group in cgroups.folders(controller):
            with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
                free = int((group / limit).read_text()) - int((group / used).read_text())
                if free < room:
                    room = min(room, free + _numbers(group / "memory.stat").get(cache, 0))
    return room + swap


def _numbers(path: Path) -> dict[str, int]:
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return {}
    return {key: int(number) for key, number in re.findall(r"^(\w+):?\s+(\d+)", text, re.M)}
