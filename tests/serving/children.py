"""Runs a function of a test module in a fresh interpreter, where it may crash or hang."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = str(Path(__file__).parents[1])


def in_child(function, *arguments):
    """What it prints. It must end with status 0, and leave stderr empty."""
    module = f"serving.{Path(function.__code__.co_filename).stem}"
    code = f"import {module} as module; module.{function.__name__}(*{arguments!r})"
    path = os.pathsep.join(filter(None, [TESTS, os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code],
        env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and not done.stderr, f"status {done.returncode}: {done.stderr}"
    return done.stdout
