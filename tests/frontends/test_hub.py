"""hf:// addresses, against a Hub that is a folder."""

import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest
from frontends.text_models import Interpreted, counting, parse

from anyshape import ModelError

WEIGHT = counting(30, 20)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The branch moves on after each download. A commit keeps its files."""
    asked = []
    for commit, weight in [("first", WEIGHT), ("second", -WEIGHT)]:
        model = parse("g (float[n, 30] x) => (float[n, 20] y) { w = Constant() y = MatMul(x, w) }")
        value = onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(weight, "w"))
        model.graph.node[0].attribute.append(value)
        path = tmp_path / commit / "onnx" / "m.onnx"
        path.parent.mkdir(parents=True)
        onnx.save(model, path, save_as_external_data=True, location="w", convert_attribute=True)

    def download(repo_id, repo_type, filename, revision):
        commit = revision if revision == "first" else "second" if asked else "first"
        asked.append((repo_type, repo_id, revision, filename))
        path = tmp_path / "snapshots" / commit / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(tmp_path / commit / filename, path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return asked


@pytest.mark.parametrize(
    ("repository", "kind", "revision"),
    [
        ("owner/repo", "model", "main"),
        ("owner/repo@refs/pr/3", "model", "refs/pr/3"),
        ("owner/repo@team%2Fnew", "model", "team/new"),
        ("spaces/owner/repo@v1", "space", "v1"),
    ],
)
def test_external_data_comes_from_the_commit_of_the_graph(downloads, repository, kind, revision):
    x = counting(2, 30)
    np.testing.assert_allclose(Interpreted(f"hf://{repository}/onnx/m.onnx")(x)[0], x @ WEIGHT)
    assert downloads == [
        (kind, "owner/repo", revision, "onnx/m.onnx"),
        (kind, "owner/repo", "first", "onnx/w"),
    ]


@pytest.mark.parametrize(
    ("address", "files", "words"),
    [
        ("owner/repo", ["README.md", "a.onnx", "onnx/b.onnx"], "files, a.onnx, onnx/b.onnx$"),
        ("owner/repo/", ["README.md"], "has no ONNX file"),
        ("owner/repo/absent.onnx", [], "cannot download 'hf://owner/repo/absent.onnx'"),
        *((x, [], "not of the form") for x in ("", "owner", "owner/repo/../m.onnx")),
    ],
)
def test_an_address_without_a_model_is_explained(downloads, monkeypatch, address, files, words):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda **_: files)
    with pytest.raises(ModelError, match=words):
        Interpreted(f"hf://{address}")
