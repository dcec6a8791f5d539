"""`replace_onnxruntime`, which cannot be undone, so each case has a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("replacing_scripts.py")


@pytest.mark.parametrize(
    "script", ["imported_before", "magika_without_onnxruntime", "silero_vad_imported_before"]
)
def test_clients_run_on_anyshape(script):
    child = subprocess.run([sys.executable, SCRIPTS, script], capture_output=True, text=True)
    assert (child.returncode, child.stdout) == (0, "passed\n"), child.stderr
