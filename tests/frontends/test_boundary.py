"""Strings, sequences and maps as inputs and outputs, in onnxruntime's Python types."""

import numpy as np
import onnx.parser
import pytest
from frontends.comparisons import agree

import anyshape


def parse(text, ml=3):
    header = f'<ir_version: 10, opset_import: ["" : 20, "ai.onnx.ml" : {ml}]>'
    return onnx.parser.parse_model(f"{header} {text}")


CLASSIFIER = parse("""
    g (string[n, 1] colour) => (string[n] label, seq(map(string, float)) odds) {
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["red", "grün"]>(colour)
        x = Flatten(hot)
        label, scores = ai.onnx.ml.LinearClassifier<
            coefficients = [1.0, -1.0, -1.0, 1.0, 0.0, 0.0], intercepts = [0.0, 0.0, 0.5],
            classlabels_strings = ["stop", "go", "ask"], post_transform = "SOFTMAX">(x)
        odds = ai.onnx.ml.ZipMap<classlabels_strings = ["stop", "go", "ask"]>(scores)
    }""")
COLOURS = [["red"], ["blue"], ["grün"], [""]]


def test_a_classifier_takes_strings_and_gives_labels_and_dicts():
    forms = np.array(COLOURS), np.array(COLOURS, object), np.array([[None], [np.nan], ["red"]])
    session = agree(CLASSIFIER, *({"colour": form} for form in forms))
    (odds,) = session.run(["odds"], {"colour": np.empty((0, 1), object)})
    assert odds == []


def test_a_model_is_cached_saved_and_loaded_with_its_strings(tmp_path):
    onnx.save(CLASSIFIER, tmp_path / "g.onnx")
    first, again = (anyshape.compile(tmp_path / "g.onnx") for _ in range(2))
    first.save(tmp_path / "g.anyshape")
    for model in first, again, anyshape.load(tmp_path / "g.anyshape"):
        assert model.inputs == [("colour", object, ("n", 1))]
        assert model.outputs == [("label", object, ("n",)), ("odds", object, ("n",))]
        results = model(COLOURS)
        assert results["label"].tolist() == ["stop", "ask", "go", "ask"]
        assert [max(odds, key=odds.get) for odds in results["odds"]] == results["label"].tolist()
    assert first(np.array([["grün".encode()]]))["label"].tolist() == ["go"]


def test_strings_that_the_model_does_not_know_are_moved_and_compared():
    model = parse("""
        g (string[n] a, string[n] b) => (string[m] both, bool[n] same, string[n] chosen)
            <string[1] end = {"."}> {
            both = Concat<axis = 0>(a, b, end)
            same = Equal(a, b)
            other = Constant<value_string = "other">()
            chosen = Where(same, a, other)
        }""")
    agree(model, {"a": np.array(["x", "y", "."]), "b": np.array(["x", "z", "."])})


@pytest.mark.parametrize(
    ("ml", "signature", "node", "given"),
    [
        (1, "string int64", 'LabelEncoder<classes_strings = ["a", "b"]>', ["b", "?"]),
        (1, "int64 string", 'LabelEncoder<classes_strings = ["a", "b"]>', [1, 2, -1]),
        (
            1,
            "int64 string",
            'CategoryMapper<cats_strings = ["a", "b"], cats_int64s = [900, -4], '
            'default_string = "none">',
            [-4, 0, 900],
        ),
        (
            4,
            "string string",
            'LabelEncoder<keys_strings = ["a", "b"], values_strings = ["b", "c"]>',
            ["b", "c", "a"],
        ),
    ],
)
def test_encoders(ml, signature, node, given):
    before, after = signature.split()
    model = parse(f"g ({before}[n] x) => ({after}[n] y) {{ y = ai.onnx.ml.{node}(x) }}", ml)
    agree(model, {"x": np.array(given)})


@pytest.mark.parametrize(
    ("kind", "result", "node", "given"),
    [
        ("string, float", "float", 'DictVectorizer<string_vocabulary = ["b", "a", "c"]>', "ca?"),
        ("int64, float", "float", "DictVectorizer<int64_vocabulary = [7, 1, 300]>", [300, 7, 2]),
        ("int64, float", "float", "CastMap", [9, 2, 5]),
        (
            "int64, float",
            "int64",
            'CastMap<cast_to="TO_INT64", map_form="SPARSE", max_map=4>',
            [3, 1, 8],
        ),
    ],
)
def test_a_map_as_input(kind, result, node, given):
    model = parse(f"g (map({kind}) x) => ({result}[1, c] y) {{ y = ai.onnx.ml.{node}(x) }}")
    agree(model, {"x": dict(zip(given, [1.5, -2.5, 3.0], strict=True))})


def test_a_sequence_as_output():
    model = parse("""
        g (float[n, 2] a, float[k] b) => (seq(float[]) both, seq(float[]) rows) {
            both = SequenceConstruct(a, a)
            rows = SplitToSequence<keepdims = 0>(b)
        }""")
    agree(model, {"a": np.ones((3, 2), "f"), "b": np.arange(4, dtype="f")})


@pytest.mark.parametrize("shape", ["[?, 2]", "[]"], ids=["declared", "of any rank"])
def test_a_sequence_as_input(shape):
    model = parse(f"""
        g (seq(float{shape}) s, int64 i) => (float[?, 2] one, float[?, 2] all, seq(float[]) rest) {{
            one = SequenceAt(s, i)
            all = ConcatFromSequence<axis = 0>(s)
            rest = SequenceErase(s, i)
        }}""")
    tensors = [np.full((rows, 2), rows, "f") for rows in (3, 0, 1)]
    session = agree(model, {"s": tensors, "i": np.array(-1)}, {"s": tensors[:1], "i": np.array(0)})
    for given, position, message in [
        (tensors, 3, "there is no position"),
        (tensors[0], 0, "'s' must be a list of arrays"),
        ([tensors[0], np.ones(2, "f")], 0, r"'s\[1\]' must have rank 2"),
        ([tensors[0], np.ones((2, 3), "f")], 0, "must have shape|must agree on their other axes"),
    ]:
        with pytest.raises(anyshape.InputError, match=message):
            session.run(None, {"s": given, "i": position})


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, r"missing input 'colour' \(object\[n, 1\]\)"),
        ({"colour": np.ones((2, 1))}, "'colour' must hold strings, not float64"),
        ({"colour": ["red"]}, "'colour' must have rank 2"),
        ({"colour": [[b"\xff"]]}, "not UTF-8"),
        ({"colour": COLOURS, "size": 1}, "unknown input 'size': the model takes 'colour'"),
    ],
)
def test_a_bad_feed_is_refused(feed, message):
    with pytest.raises(anyshape.InputError, match=message):
        anyshape.compile(CLASSIFIER)(feed)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(string[n] x) => (float[n] y) { y = Cast<to = 1>(x) }", "a string tensor as input 0"),
        ("(int64[n] x) => (string[n] y) { y = Cast<to = 8>(x) }", "string tensors are not"),
        ("(string[n] x) => (string[n] y) { y = Add(x, x) }", "a string tensor as input 0"),
        ("(int64[n] x) => (string[n] y) { y = Identity(x) }", "not of the kind"),
        ("(string[n] x) => (int64[n] y) { y = Identity(x) }", "not a tensor of numbers"),
        ("(string[n] x, int64[n] i) => (bool[n] y) { y = Equal(x, i) }", "mixes strings"),
    ],
)
def test_codes_never_pass_for_numbers(graph, message):
    with pytest.raises(anyshape.ModelError, match=message):
        anyshape.compile(parse(f"g {graph}"))
