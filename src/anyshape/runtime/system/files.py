"""Files that others may remove or replace while they are mapped, and their owners."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import BinaryIO

__all__ = ["is_trusted", "open_shared", "replace"]

if sys.platform == "win32":
    from anyshape.runtime.system.windows_files import is_trusted, open_shared, replace
else:

    def open_shared(path: Path) -> BinaryIO:
        return path.open("rb")

    def replace(draft: Path, path: Path) -> None:
        """Renames `draft` to `path`. Whoever has the old file open keeps that."""
        draft.replace(path)

    def is_trusted(descriptor: int) -> bool:
        """Whether a file belongs to this user or to the system's administrator."""
        return os.fstat(descriptor).st_uid in (0, os.geteuid())
