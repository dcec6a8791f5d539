"""A fixed part of the sweep. It runs apart, since importing OpInfo changes torch's flags."""

import subprocess
import sys
from pathlib import Path

from systems import linux_only


@linux_only  # it forks a process that has used torch
def test_a_sample_of_operators_runs_and_agrees_with_eager_mode():
    command = [sys.executable, "-m", "opinfo", "--samples", "1", "--shard", "1/53"]
    ended = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
