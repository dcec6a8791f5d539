"""Files go between Linux and Windows. `make test-windows` gives the command of the other Python."""

import json
import os
import shlex
import subprocess

import numpy as np
import pytest
from stored.models import assert_is_layer, layer, script_for, weight

import anyshape

WINDOWS_PYTHON = shlex.split(os.environ.get("WINDOWS_PYTHON", ""))


@pytest.mark.skipif(not WINDOWS_PYTHON, reason="needs WINDOWS_PYTHON")
@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64"])
def test_each_system_rebuilds_what_the_other_saved(tmp_path, target):
    w = weight(40, 24)
    anyshape.compile(layer(w), target=target).save(tmp_path / "linux")
    script = script_for("anyshape.load('linux'); model.save('windows')", 40)
    script += "print(json.dumps([sys.platform, anyshape.load('windows').stats.origin]))"
    printed = subprocess.check_output([*WINDOWS_PYTHON, "-c", script], cwd=tmp_path)
    found, reopened = map(json.loads, printed.splitlines())
    assert (found["origin"], reopened) == ("rebuilt", ["win32", "loaded"])
    np.testing.assert_allclose(found["y"][0], np.maximum(w.sum(0), 0), atol=1e-4)
    back = anyshape.load(tmp_path / "windows")
    assert back.stats.origin == "rebuilt"
    assert_is_layer(back, w)
