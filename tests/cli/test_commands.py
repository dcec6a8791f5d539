import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from cli.commands import invoke, report
from frontends.text_models import parse
from systems import needs_links

import anyshape
from anyshape.api import TensorInfo
from anyshape.cli import default_sizes
from anyshape.cli.measuring import relative_error
from anyshape.cli.transformer import build_transformer
from anyshape.frontends.onnx import OnnxSource

MODEL = """
<ir_version: 9, opset_import: ["" : 20]>
small (float[batch, seq] x, int64[batch] ids) => (float[?, ?] y, float[?] file)
    <float[3] table = {5, 6, 7}, float[20] ramp = {0,1,2,3,4,5,6,7,8,9,0,1,2,3,4,5,6,7,8,9},
     int64[1] zero = {0}>
{
    seq = Shape<start = 1>(x)
    positions = Slice(ramp, zero, seq)
    shifted = Add(x, positions)
    file = Gather(table, ids)
    squashed = Tanh(shifted)
    doubled = Add(squashed, squashed)
    y = Concat<axis = 1>(doubled, x)
}
"""
X, IDS = np.zeros((2, 3), np.float32), np.array([2, 0])


@pytest.fixture(autouse=True)
def files(folder):
    onnx.save(onnx.parser.parse_model(MODEL), "m.onnx")
    np.savez("feed.npz", x=X, ids=IDS)
    np.save("x.npy", X)
    np.save("far.npy", np.array([3]))
    np.save("objects.npy", np.array([{}]))
    np.savez_compressed("damaged.npz", x=np.arange(999))
    data = Path("damaged.npz").read_bytes()
    Path("damaged.npz").write_bytes(data[:60] + b"\xff" * 10 + data[70:])


def shapes_of(arrays):
    return {each["name"]: each["shape"] for each in arrays}


def test_demo_checks_several_shapes_on_one_compilation():
    found = report("demo")
    assert (found["compilations"], found["fallbacks"], found["agrees"]) == (1, [], True)
    assert "seq <= 512" in found["constraints"]
    assert len(found["runs"]) >= 5
    assert all(run["output"] == [run["batch"], run["seq"], 128] for run in found["runs"])
    assert 0 < max(run["error"] for run in found["runs"]) < 1e-5


def test_demo_fails_where_results_differ(monkeypatch):
    monkeypatch.setattr("anyshape.cli.demo._SHAPES", [(1, 3)])
    assert "Every result agrees" in invoke("demo").stdout
    monkeypatch.setattr("anyshape.cli.demo.interpreted", lambda *_: {"hidden": X})
    assert "DO NOT agree" in invoke("demo", 1).stdout


def test_the_demo_model_is_valid_and_matches_onnxruntime():
    model = build_transformer()
    onnx.checker.check_model(model, full_check=True)
    feed = {"input_ids": np.array([[5, 9, 2]]), "attention_mask": np.array([[1, 1, 0]])}
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert relative_error(anyshape.compile(model)(feed)["hidden"], want) < 1e-5


@pytest.mark.parametrize(
    ("kind", "name"),
    [("bfloat16", "bfloat16"), ("float8e5m2", "float8_e5m2"), ("int4", "int4")],
)
def test_run_saves_narrow_types_as_bytes_and_takes_them_back(kind, name):
    graph = f"same ({kind}[n] x) => ({kind}[n] y) {{ y = Identity(x) }}"
    onnx.save(parse(graph, opset=21), "same.onnx")
    x = np.array([-3, 0, 6]).astype(name)
    np.save("x.npy", x.view(f"V{x.itemsize}"))
    invoke("run same.onnx -i x.npy -o y.npy")
    invoke("run same.onnx -i y.npy -o out.npz")
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["y"].view(name), x, strict=True)


def test_run_reads_and_saves_arrays():
    assert "[2, 6]" in invoke("run m.onnx -i feed.npz -o out.npz").stdout
    with np.load("out.npz") as saved:
        assert saved["file"].tolist() == [7, 5]
        np.testing.assert_allclose(saved["y"][0], [*2 * np.tanh([0, 1, 2]), 0, 0, 0], atol=1e-6)


def test_run_takes_and_gives_a_lone_npy_file():
    text = (
        '<ir_version: 9, opset_import: ["" : 20]> e (float[a, b] x) => (float[a, b] y) {y=Exp(x)}'
    )
    onnx.save(onnx.parser.parse_model(text), "exp.onnx")
    os.renames("x.npy", "rate=3/x.npy")
    for given in ("rate=3/x.npy", "x=rate=3/x.npy"):
        invoke(f"run exp.onnx -i {given} -o y.npy")
        np.testing.assert_array_equal(np.load("y.npy"), X + 1)


@pytest.mark.parametrize(
    ("arguments", "batch", "seq"),
    [
        ("", 1, 16),
        ("-s batch=3,seq=5", 3, 5),
        ("-s seq=0 -s batch=4", 4, 0),
        ("-i x=x.npy", 2, 3),
    ],
)
def test_run_draws_the_inputs_that_are_not_given(arguments, batch, seq):
    found = report(f"run m.onnx {arguments}")
    assert shapes_of(found["inputs"]) == {"x": [batch, seq], "ids": [batch]}
    assert shapes_of(found["outputs"]) == {"y": [batch, 2 * seq], "file": [batch]}


def test_the_seed_decides_the_random_inputs():
    a, b, c = (report(f"run m.onnx --seed {seed}")["outputs"] for seed in (1, 1, 2))
    assert a == b != c


def test_bench_has_a_row_for_each_size():
    line = "bench m.onnx -s batch=2,seq=3 -s seq=7 --duration 0"
    found = report(line)
    assert [run["sizes"] for run in found["runs"]] == [
        {"batch": 2, "seq": 3},
        {"batch": 1, "seq": 7},
    ]
    assert found["compilations"] == 1
    assert "batch=2, seq=3" in invoke(line).stdout


def test_bench_against_a_peer_never_imports_it_here():
    np.save("ids.npy", IDS.astype(np.int32))
    script = """import sys, anyshape.cli
anyshape.cli.app(sys.argv[1:], standalone_mode=False)
assert "onnxruntime" not in sys.modules"""
    line = "bench m.onnx --against onnxruntime -i ids=ids.npy -s seq=3 -s seq=9 --duration 0 --json"
    found = json.loads(subprocess.check_output([sys.executable, "-c", script, *line.split()]))
    assert [run["sizes"]["seq"] for run in found["runs"]] == [3, 9]
    for run in found["runs"]:
        assert run["speedup"] == pytest.approx(run["peer_median_ms"] / run["median_ms"])
        assert run["error"] < 1e-6


def test_bench_shows_where_the_peer_differs_or_fails():
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }"), "random.onnx")
    header, row, *_ = invoke("bench random.onnx --against onnxruntime --duration 0").stdout.split(
        "\n"
    )
    assert header.split() == "sizes anyshape ms onnxruntime ms speed-up error".split()
    assert float(row.split()[-1]) > 0.1
    onnx.save(parse("g (bfloat16[n] x) => (bfloat16[n] y) { y = Neg(x) }"), "narrow.onnx")
    assert "onnxruntime cannot run" in invoke("bench narrow.onnx --against onnxruntime", 1).stderr
    invoke("compile m.onnx -o saved")
    assert "needs an ONNX file" in invoke("bench saved --against onnxruntime", 1).stderr


@pytest.mark.parametrize(
    ("shapes", "constraints", "fixed", "sizes"),
    [
        ([("n", "t")], [], {}, {"n": 1, "t": 16}),
        ([("t", "batch", 8)], [], {}, {"t": 16, "batch": 1}),
        ([("n", "n"), ("k",)], [], {}, {"n": 16, "k": 16}),
        ([("n", 3, "h", "w")], ["h >= 300", "h % 32 == 0"], {"w": 5}, {"n": 1, "h": 320, "w": 5}),
        ([("h",), ("w",)], ["h*w == 49", "w == h"], {}, {"h": 7, "w": 7}),
        ([("n", "t")], ["t >= 48000", "u0 <= 3"], {}, {"n": 1, "t": 48000}),
        ([("a",), ("b",)], ["a broadcasts with b + 1"], {"a": 12}, {"a": 12, "b": 11}),
        ([("a",)], ["a <= 3", "a >= 9"], {}, {"a": 16}),
    ],
)  # fmt: skip
def test_default_sizes(shapes, constraints, fixed, sizes):
    inputs = [TensorInfo("x", X.dtype, shape) for shape in shapes]
    assert default_sizes.complete(inputs, constraints, fixed) == sizes


@pytest.mark.parametrize("command", ["run", "check", "check --precision half", "explain"])
def test_default_sizes_meet_the_constraints(command):
    text = """g (float[n, t] x) => (float[n, ?, 7] y) <int64[3] s = {0, -1, 7}>
        { r = Reshape(x, s)  y = Exp(r) }"""
    onnx.save(parse(text), "sevens.onnx")
    result = invoke(f"{command} sevens.onnx --json")
    assert not result.stderr and '"t": 14' in result.stdout


def test_the_version_and_the_list_of_operators():
    assert invoke("--version").stdout == f"anyshape {importlib.metadata.version('anyshape')}\n"
    assert "grad_out index count" in invoke("tile").stdout
    assert "scatter_mean" in [each["name"] for each in report("tile")["operators"]]


def test_shapes_of_a_large_model_are_a_summary():
    onnx.save(build_transformer(), "large.onnx")
    lines = invoke("shapes large.onnx").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["input", "input", "output"]
    assert len(lines) < 20 and any("seq <= 512" in line for line in lines)
    assert "MatMul" in invoke("shapes large.onnx --all").stdout


def test_shapes_lists_tensors_ranges_and_constraints():
    found = report("shapes m.onnx")
    assert shapes_of(found["tensors"])["y"] == ["batch", "2*seq"]
    assert found["tensors"][-1]["range"] == [[0, None], [0, 40]]
    assert [each["condition"] for each in found["constraints"]] == ["seq <= 20"]
    text = invoke("shapes m.onnx").stdout
    assert "[batch, 2*seq]" in text
    assert "[0~, 0~40]" in text


def test_shapes_saves_the_annotated_model():
    invoke("shapes m.onnx -o annotated.onnx")
    assert onnx.load("annotated.onnx") == anyshape.infer_shapes(onnx.load("m.onnx"))


@pytest.mark.parametrize("name", ["m.onnxtxt", "m.json"])
def test_shapes_saves_the_form_that_the_name_asks_for(name):
    onnx.save(onnx.load("m.onnx"), name)
    invoke(f"shapes {name} -o {name}")
    assert report(f"shapes {name}") == report("shapes m.onnx")


def test_a_failure_leaves_the_model_that_shapes_would_replace(monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    before = {path: path.read_bytes() for path in Path().glob("m.*")}
    monkeypatch.setattr(os, "fsync", fail)
    assert "disk is full" in invoke("shapes m.onnx -o m.onnx", 1).stderr
    assert {path: path.read_bytes() for path in Path().glob("m.*")} == before


def test_check_passes_a_model_that_is_compiled_right():
    found = report("check m.onnx")
    assert (found["agrees"], found["first"], list(found["errors"])) == (True, None, ["y", "file"])


@needs_links
def test_check_names_the_first_node_that_differs(monkeypatch):
    """The weights are behind a link, as in the Hub's cache."""
    model = onnx.load("m.onnx")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones(300, "f"), "table"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights")
    os.renames("weights", "blobs/weights")
    os.symlink("blobs/weights", "weights")
    real_compile = anyshape.compile

    def miscompile(source, **options):
        _, graph, weights = (OnnxSource(source) if isinstance(source, str) else source).archive()
        wrong = OnnxSource(graph.replace(b"Tanh", b"Sinh"), weights.__getitem__)
        return real_compile(wrong, **options)

    monkeypatch.setattr(anyshape, "compile", miscompile)
    found = report("check m.onnx", 1)
    assert found["first"] == {"node": "node 'squashed' (Tanh)", "tensor": "squashed"}
    assert found["errors"]["file"] == 0 < found["errors"]["y"]
    assert "node 'squashed' (Tanh)" in invoke("check m.onnx", 1).stdout


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([np.nan], [1.0], np.inf),
        ([1.0], [-np.inf], np.inf),
        ([10**9 + 1], [10**9], np.inf),
        ([1.0], [[1.0]], np.inf),
    ],
)
def test_relative_error(got, want, error):
    assert relative_error(np.array(got), np.array(want)) == error


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *(
            (f"{command} absent.onnx", "absent.onnx")
            for command in "run bench shapes check".split()
        ),
        ("run feed.npz", "not an ONNX model"),
        ("run hf://half", "hf://owner/repo"),
        ("run m.onnx -s seq", "NAME=N"),
        ("run m.onnx -s seq=-1", "NAME=N"),
        ("run m.onnx -s length=3", "batch, seq"),
        ("run m.onnx -s seq=21", "--size batch=1,seq=21"),
        ("run m.onnx -s seq=99999999999999999999", "does not fit in memory"),
        ("run m.onnx -s seq=4 -i x=x.npy", "it is 3 in 'x'"),
        ("run m.onnx -i x.npy", "NAME=x.npy"),
        ("run m.onnx -i z=x.npy", "'z'"),
        ("run m.onnx -i ids=far.npy", "Gather"),
        ("run m.onnx -i absent.npz", "absent.npz"),
        ("run m.onnx -i x=m.onnx", "not an .npy or .npz file"),
        ("run m.onnx -i x=objects.npy", "not an .npy or .npz file"),
        ("run m.onnx -i damaged.npz", "not an .npy or .npz file"),
        *((f"{x} ./m.onnx m.onnx", "model itself") for x in ("run -o", "compile -o")),
        ("bench m.onnx --duration 0 --trace m.onnx", "model itself"),
        ("explain m.onnx --html m.onnx", "model itself"),
        ("run m.onnx -o y.npy", "use .npz"),
        ("run m.onnx -o absent/y.npz", repr(os.path.join("absent", "y.npz"))),
        ("demo --target tpu", "tpu"),
    ],
)
def test_an_error_is_one_line_that_names_its_cause(line, words):
    result = invoke(line, 1)
    assert result.stdout == ""
    (message,) = result.stderr.splitlines()
    assert message.startswith("error: ")
    assert words in message
    assert words in report(line, 1)["error"]


def test_help_needs_no_compiler():
    script = "import sys, anyshape.cli; print({'onnx', 'llvmlite'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    assert all(name in invoke("--help").stdout for name in "demo run bench shapes check".split())
