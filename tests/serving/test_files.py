"""Files and names as users have them."""

import gzip
import os
import zipfile

import numpy as np
import onnx
import pytest
from serving.models import parse
from systems import ODD_NAMES, needs_links, posix_only
from typer.testing import CliRunner

import anyshape
from anyshape.cli import app

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
ODD = ['a"b\\', "x\ny\x1b[2J\0", "../../up", "{value} %s ${x}", "@main", "模型 é", "</script>", " "]


def written(folder, location="weights", name="model.onnx"):
    model = parse("g (float[n, 3] x) => (float[n, 4] y) { y = MatMul(x, w) }")
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=WEIGHT.shape)
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    (folder / location).write_bytes(WEIGHT.tobytes())
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


def assert_works(model):
    np.testing.assert_array_equal(model(np.eye(3, dtype=np.float32))["y"], WEIGHT)


def assert_refused(path, words):
    for opener in (anyshape.compile, anyshape.InferenceSession, anyshape.Decoder):
        with pytest.raises(anyshape.ModelError, match=words) as caught:
            opener(path)
        assert str(caught.value).isprintable()
    for command in ("run", "shapes"):
        result = CliRunner().invoke(app, [command, str(path)])
        assert (result.exit_code, type(result.exception)) == (1, SystemExit)
        assert result.stderr.startswith("error: ") and result.stderr[:-1].isprintable()


@pytest.mark.parametrize("links", [("model.onnx", "weights"), ("weights",)])
@needs_links
def test_a_hub_cache(tmp_path, links):
    path = written(tmp_path / "snapshots" / "main" / "onnx")
    (tmp_path / "blobs").mkdir()
    for name in links:
        path.with_name(name).rename(tmp_path / "blobs" / name[::-1])
        path.with_name(name).symlink_to(f"../../../blobs/{name[::-1]}")
    assert_works(anyshape.compile(path))


@pytest.mark.parametrize("name", ["my model (1)", "模型 é", *ODD_NAMES])
def test_paths_in_any_script(tmp_path, name):
    path = written(tmp_path / name, "权 重/w.bin", f"{name}.onnx")
    for _ in range(2):  # the second comes from the cache
        assert_works(model := anyshape.compile(path))
    model.save(path.with_suffix(".anyshape"))
    assert_works(anyshape.load(path.with_suffix(".anyshape")))


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (POINTER, "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML page"),
        (b'{"error": "Entry not found"}', "JSON"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b"", "empty"),
    ],
)
def test_other_files_are_named(tmp_path, contents, words):
    (path := tmp_path / "model.onnx").write_bytes(contents)
    assert_refused(path, words)
    with pytest.raises(anyshape.ModelError, match=words):
        anyshape.compile(contents)
    with pytest.raises(anyshape.ModelError, match=words if contents else "truncated"):
        anyshape.load(path)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = (path := written(tmp_path)).read_bytes()
    for length in range(whole.index(b"local") - 4):
        path.write_bytes(whole[:length])
        with pytest.raises(anyshape.ModelError, match=r"cut short|empty|no graph"):
            anyshape.compile(path)


@pytest.mark.parametrize(
    ("words", "spoil"),
    [
        ("is missing", lambda weights: None),
        ("Git LFS pointer", lambda weights: weights.write_bytes(POINTER)),
        ("cut short", lambda weights: weights.write_bytes(bytes(8))),
        ("not a regular file", lambda weights: weights.mkdir()),
        pytest.param("not a regular file", lambda weights: os.mkfifo(weights), marks=posix_only),
        pytest.param(
            "outside the model's folder",
            lambda weights: weights.symlink_to(weights.parent.with_name("elsewhere")),
            marks=needs_links,
        ),
    ],
)
def test_bad_external_data(tmp_path, words, spoil):
    weights = (path := written(tmp_path / "model")).with_name("weights")
    weights.rename(tmp_path / "elsewhere")
    spoil(weights)
    assert_refused(path, words)


def test_bad_graphs(tmp_path):
    for words, nodes in {
        "cycle": "y = Neg(z)  z = Neg(y)",
        "nothing defines": "y = Neg(z)",
    }.items():
        model = parse(f"g (float[n] x) => (float[n] y) {{ {nodes} }}")
        for node in model.graph.node:
            node.name = ODD[1]
        onnx.save(model, tmp_path / "model.onnx")
        assert_refused(tmp_path / "model.onnx", words)


def test_odd_names_stay_data(tmp_path):
    """Each is the name of an output, of a node and of a size. The nodes are in reverse order."""
    make, info = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    nodes = [make("Gather", [f"{name}x", "at"], [name], name) for name in ODD]
    nodes += [make("Neg", [f"{name}in"], [f"{name}x"], "") for name in ODD]
    inputs = [*(info(f"{name}in", 1, [name]) for name in ODD), info("at", 7, [1])]
    graph = onnx.helper.make_graph(nodes, "", inputs, [info(name, 1, None) for name in ODD])
    onnx.save(onnx.helper.make_model(graph), path := tmp_path / "model.onnx")
    anyshape.compile(path).save(tmp_path / "m.anyshape")
    model, arrays = anyshape.load(tmp_path / "m.anyshape"), [[1.0] * (n + 1) for n in range(8)]
    assert {name: y.item() for name, y in model(*arrays, [0]).items()} == dict.fromkeys(ODD, -1)
    sizes = {each.shape[0] for each in model.inputs[:-1]}
    assert len(sizes) == len(ODD) and all(size.isidentifier() for size in sizes)
    with pytest.raises(anyshape.InputError, match="out of range") as caught:
        model(*arrays, [1])
    assert str(caught.value).isprintable()
    result = CliRunner().invoke(app, ["run", str(path), "-o", str(tmp_path / "out.npz")])
    assert result.exit_code == 0 and "\x1b" not in result.output
    with zipfile.ZipFile(tmp_path / "out.npz") as archive:
        members = archive.namelist()
    assert len(members) == len(ODD) and not any("../" in member for member in members)
    code = b"".join(model._provider.program(model._provider.stored_variants()[0]).image.code)
    assert not any(name.encode() in code for name in ODD[:-1])
