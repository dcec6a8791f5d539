"""The exported folder: run in Triton's interpreter, and lowered by Huawei's compilers."""

import json

import numpy as np
import onnx
import pytest
import torch
from devices import models
from devices.ascend import Interpreted, exported, lowered
from typer.testing import CliRunner

import anyshape
from anyshape.backends.triton.ascend.export import CHIPS
from anyshape.backends.triton.ascend.shipped import self_check
from anyshape.cli import app
from anyshape.tiling import blocks

_RNG = np.random.default_rng(0)
_ROUTED = {
    "x": _RNG.standard_normal((9, 1100)).astype(np.float16),
    "ids": _RNG.integers(-1, 256, (9, 4), np.int32),
    "scale": _RNG.random((1, 1100), np.float32),
}
REQUIRED = {
    "glue": (models.glue, models.glue_feed(2, 5, 3)),
    "routing": (lambda: models.routing(quant_mode=1), _ROUTED),
    "routing with padding": (lambda: models.routing(-1, drop_pad_mode=1), _ROUTED),
    "gradient": (models.scatter_mean_gradient, models.gradient_feed(1, 70, 1, 40, 5)),
}
LOOP = """
    g (float[n] x, int64 turns) => (float[m] last, float[t, n] all) {
        last, all = Loop<body = step (int64 i, bool go, float[k] a) => (on, b, c) {
            on = Identity(go)
            b = Concat<axis = 0>(a, x)
            c = Neg(x)
        }>(turns, "", x)
    }
"""
OTHERS = {
    "encoder": (lambda: models.encoder(np.float16), models.encoder_feed(2, 9)),
    "loop": (lambda: models.parsed(LOOP), {"x": np.float32([1, 2, 3]), "turns": np.array(3)}),
}


@pytest.fixture
def interpreted(triton):
    return Interpreted


@pytest.mark.parametrize("name", REQUIRED | OTHERS)
def test_the_launcher_passes_its_self_check(interpreted, tmp_path, name):
    model, feed = (REQUIRED | OTHERS)[name]
    folder = exported(tmp_path, model(), feed)
    assert self_check.compare(interpreted(folder), folder) == []


def test_the_self_check_notices_a_wrong_kernel(interpreted, tmp_path):
    folder = exported(tmp_path, models.glue(), models.glue_feed(1, 2, 1))
    kernels = folder / "kernels.py"
    kernels.write_text(kernels.read_text().replace("libdevice.tanh", "libdevice.sinh"))
    assert self_check.compare(interpreted(folder), folder) == ["pooled differs"]


def test_the_launcher_refuses_bad_inputs(interpreted, tmp_path):
    make, feed = REQUIRED["gradient"]
    model = interpreted(exported(tmp_path, make(), feed))
    given = {name: torch.from_numpy(x) for name, x in feed.items()}
    with pytest.raises(ValueError, match="index 9 is out of range for 5 targets"):
        model(**given | {"index": torch.tensor([[[0], [9]]], dtype=torch.int32)})
    with pytest.raises(ValueError, match="two axes the same name"):
        model(**given | {"count": torch.ones(1, 4, 1)})
    with pytest.raises(ValueError, match="'index' must be int32 of rank 3"):
        model(**given | {"index": torch.tensor([0])})


def test_the_command_writes_a_folder_and_spares_other_files(tmp_path):
    onnx.save(models.glue(), tmp_path / "glue.onnx")
    command = ["compile", str(tmp_path / "glue.onnx"), "--target", "ascend950", "--json", "-o"]
    for _ in range(2):
        done = CliRunner().invoke(app, [*command, str(tmp_path / "out")])
        assert json.loads(done.stdout)["kernels"] >= 2
    (tmp_path / "kernels.py").write_text("mine")
    refused = CliRunner().invoke(app, [*command, str(tmp_path)])
    assert refused.exit_code and "already has a kernels.py" in refused.output
    assert (tmp_path / "kernels.py").read_text() == "mine"


def test_what_an_npu_cannot_do_is_refused(tmp_path):
    with pytest.raises(anyshape.Error, match="anyshape compile MODEL --target ascend910b"):
        anyshape.compile(models.glue(), target="ascend910b")
    doubles = models.parsed("g (double[n] x) => (double[n] y) { y = Neg(x) }")
    with pytest.raises(anyshape.Error, match="float64"):
        exported(tmp_path / "out", doubles, {"x": np.ones(2)})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", REQUIRED)
def test_kernels_lower_to_hivm_within_the_buffer(tmp_path, name, target):
    model, feed = REQUIRED[name]
    done = lowered(exported(tmp_path, model(), feed, target))
    assert done.returncode == 0, done.stdout + done.stderr
    kernels = (tmp_path / "kernels.py").read_text().count("do_not_specialize")
    assert done.stdout.count(f"lowers to HIVM for {CHIPS[target]}") == kernels > 0
    if name == "gradient":
        assert all(
            f"gradient_{mode}" in done.stdout for mode in ("small", "large", "batch", "line")
        )


@pytest.mark.parametrize("target", CHIPS)
def test_an_oversized_tile_is_caught(tmp_path, monkeypatch, target):
    model = models.parsed("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    feed = dict.fromkeys("ab", np.ones(3, np.float32))
    assert lowered(exported(tmp_path, model, feed, target)).returncode == 0
    monkeypatch.setattr(blocks, "fitting_elements", lambda *_: 65536)
    done = lowered(exported(tmp_path, model, feed, target))
    assert done.returncode == 1
    assert "ub overflow" in done.stdout.lower()
