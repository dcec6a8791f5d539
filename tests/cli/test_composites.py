"""The commands on models with strings, sequences and maps."""

import numpy as np
import onnx
import pytest
from cli.commands import invoke, report

import anyshape
from anyshape.cli.measuring import output_errors
from anyshape.frontends.onnx import OnnxSource

MODEL = """<ir_version: 9, opset_import: ["" : 20, "ai.onnx.ml" : 3]>
g (string[n, 1] word, seq(float[2]) list, map(string, float) counts)
    => (string[n] label, seq(map(string, float)) odds, seq(float[2]) longer, float[1, 2] row)
    <int64 zero = {0}, float[1, 2] ramp = {1, 2}>
{
    number = ai.onnx.ml.LabelEncoder<keys_strings = ["b", "a"], values_floats = [1.0, -2.0]>(word)
    x = MatMul(number, ramp)
    label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["b", "a"],
        coefficients = [1.0, 2.0, -1.0, 0.5], intercepts = [0.0, 1.0]>(x)
    odds = ai.onnx.ml.ZipMap<classlabels_strings = ["b", "a"]>(scores)
    first = SequenceAt(list, zero)
    longer = SequenceInsert(list, first)
    row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["b", "a"]>(counts)
}"""


@pytest.fixture(autouse=True)
def model(folder):
    onnx.save(onnx.parser.parse_model(MODEL), "m.onnx")


def test_run_saves_them_as_arrays():
    np.save("words.npy", [["b"], ["a"]])
    assert "string" in invoke("run m.onnx -i word=words.npy -s list_length=1 -o out.npz").stdout
    with np.load("out.npz") as saved:
        assert saved["label"].tolist() == ["b", "a"]
        assert (saved["odds.keys"].tolist(), saved["odds"].tolist()) == (
            ["a", "b"],
            [[1, 5], [1, -10]],
        )
        assert saved["longer.0"].tolist() == saved["longer.1"].tolist()


def test_the_other_commands_draw_and_compare_them():
    for line in ("check m.onnx", "check m.onnx --precision half"):
        assert list(report(line)["errors"]) == ["label", "odds", "longer", "row"]
    (run,) = report("bench m.onnx --against onnxruntime --duration 0")["runs"]
    assert run["error"] < 1e-6
    assert not invoke("explain m.onnx").stderr
    rows = [line.split()[:3] for line in invoke("shapes m.onnx").stdout.splitlines()]
    assert ["output", "label", "string"] in rows and ["input", "list", "seq(tensor(float))"] in rows


def test_check_bisects_past_them(monkeypatch):
    real_compile = anyshape.compile

    def miscompile(source, **options):
        model = (OnnxSource(source) if isinstance(source, str) else source).load()
        model = onnx.ModelProto.FromString(model.SerializeToString())
        for node in model.graph.node:
            if node.op_type == "DictVectorizer":
                node.attribute[0].strings.reverse()
        return real_compile(model, **options)

    monkeypatch.setattr(anyshape, "compile", miscompile)
    assert report("check m.onnx", 1)["first"]["tensor"] == "row"


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([{"a": 3.0, "b": 4.5}], [{"b": 4.0, "a": 3.0}], 0.1),
        ({"a": 1.0}, {"b": 1.0}, np.inf),
        ([np.ones(2)], [np.ones(2)] * 2, np.inf),
        (np.array(["a"], object), np.array(["b"], object), np.inf),
    ],
)
def test_their_errors(got, want, error):
    assert output_errors({"y": got}, {"y": want}) == {"y": error}
