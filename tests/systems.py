"""Marks for the tests of what not every operating system has."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

IS_WINDOWS = sys.platform == "win32"


def _can_link():
    """Windows takes a privilege for it, and Wine only pretends."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to("anywhere")
        except OSError:
            return False
        return Path(folder, "link").is_symlink()


posix_only = pytest.mark.skipif(IS_WINDOWS, reason="needs POSIX")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_links = pytest.mark.skipif(not _can_link(), reason="needs symbolic links")
# Only Linux has file names that are not Unicode.
ODD_NAMES = [os.fsdecode(b"caf\xe9")] if sys.platform == "linux" else []
