"""What the user still holds of a model may change: no later program or saved file does."""

import os

import numpy as np
import onnx
import pytest
from frontends.text_models import parse
from stored.models import overwrite

import anyshape

X, ONE = np.ones((2, 300), np.float32), np.ones((1, 300), np.float32)


def scaling(factor):
    """A call with one row needs a second program."""
    model = parse("g (float[n, 300] x) => (y) { s = Squeeze(x)  y = Mul(s, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(factor * X[0], "w"))
    return model


def rewrite(path, data):
    """As `cp -p` may, it leaves the file's inode, size and time."""
    before = path.stat()
    overwrite(path, data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edited_proto(tmp_path):
    model = anyshape.compile(proto := scaling(2))
    proto.CopyFrom(scaling(5))
    model.save(tmp_path / "m")
    for each in (model, anyshape.load(tmp_path / "m")):
        assert all((each(x)["y"] == 2).all() for x in (X, ONE))


@pytest.mark.parametrize("megabytes", ["0", "100"], ids=["no cache", "cache"])
def test_a_file_that_keeps_its_time(tmp_path, monkeypatch, megabytes):
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", megabytes)
    onnx.save(scaling(2), path := tmp_path / "m.onnx")
    anyshape.compile(path)(ONE)
    model = anyshape.compile(path)
    rewrite(path, scaling(5).SerializeToString())
    assert (model(X)["y"] == 2).all()
    for use in (lambda: model(ONE), lambda: model.save(tmp_path / "m")):
        with pytest.raises(anyshape.ModelError, match="has changed"):
            use()


def test_a_mapped_saved_model_that_keeps_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr("anyshape.storage.container.SMALLEST_MAPPED_FILE", 1)
    for factor in (2, 5):
        anyshape.compile(scaling(factor)).save(tmp_path / str(factor))
    model = anyshape.load(tmp_path / "2")
    rewrite(tmp_path / "2", (tmp_path / "5").read_bytes()[: (tmp_path / "2").stat().st_size])
    with pytest.raises(anyshape.ModelError, match="has changed"):
        model(ONE)
