"""ONNX's text forms, as `onnx.save` writes them and as editors and shells save them again."""

import numpy as np
import onnx
import pytest
from frontends.text_models import parse

import anyshape
from anyshape.frontends.onnx import OnnxSource

MODEL = parse("""g (float[n, 2] x) => (float[n, 2] y) <float[2] w = {1.5, -2}>
    { y = Mul(x, w) }""")
MODEL.doc_string = "größer"
FORMS = ["onnxtxt", "textproto", "json"]


@pytest.mark.parametrize("suffix", "onnxtxt onnxtext txtpb pbtxt prototxt onnxjson JSON".split())
def test_a_text_form_runs_and_is_saved(tmp_path, suffix):
    onnx.save(MODEL, written := tmp_path / f"m.{suffix.lower()}")
    anyshape.compile(written.rename(tmp_path / f"m.{suffix}")).save(tmp_path / "saved")
    assert anyshape.load(tmp_path / "saved")(np.ones((1, 2), "f"))["y"].tolist() == [[1.5, -2]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("form", FORMS)
def test_encodings_and_line_ends(tmp_path, form, newline, encoding):
    onnx.save(MODEL, path := tmp_path / f"m.{form}")
    clean, comment = OnnxSource(path).load(), "" if form == "json" else "# a note\n"
    path.write_text(comment + path.read_text("utf-8"), encoding, newline=newline)
    assert OnnxSource(path).load() == clean
    assert clean.doc_string == "größer"


@pytest.mark.parametrize("form", FORMS)
def test_a_wrong_file_is_named(tmp_path, form):
    onnx.save(MODEL, path := tmp_path / f"m.{form}")
    text = path.read_bytes()
    with pytest.raises(anyshape.ModelError, match="it is ONNX as text"):
        anyshape.compile(text)
    for data, reason in {text[:-60]: form, b"<!DOCTYPE html>": "an HTML page"}.items():
        path.write_bytes(data)
        with pytest.raises(anyshape.ModelError, match=f"not an ONNX model.*{reason}"):
            anyshape.compile(path)
