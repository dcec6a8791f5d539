"""The control groups that limit this process, as a container or a service manager sets them."""

from __future__ import annotations

import contextlib
from pathlib import Path, PurePosixPath

_MOUNT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def folders(controller: str) -> list[Path]:
    """The process's group and all above it. Version 2 has one tree, and 1 one for each controller.

    Some may not exist: a container can have its own group mounted as the root.
    """
    group = PurePosixPath()
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
    return [_MOUNT / controller / each for each in (group, *group.parents)]
