"""A torch that is too old is refused, and one that is too new is tried."""

import subprocess
import sys
import warnings

import pytest

from anyshape.pytorch.versions import check_version


def test_tested_releases_pass_in_silence_and_newer_ones_warn():
    with warnings.catch_warnings(action="error"):
        for version in ("2.11.0a0+git1234", "2.13.1+cu130"):
            check_version(version)
    for version in ("2.14.0.dev20261201", "3.0.0"):
        with pytest.warns(UserWarning, match=f"2.11 to 2.13, and this is {version}"):
            check_version(version)


def test_an_old_torch_is_refused_only_where_a_model_is_captured():
    script = """import torch, anyshape
torch.__version__ = "2.9.1"
print(anyshape.ops.gather([5, 6], [1]).tolist())
anyshape.compile(torch.nn.ReLU(), torch.ones(2))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "[6]"
    assert "needs torch 2.11 or later, and this is 2.9.1" in done.stderr.splitlines()[-1]
