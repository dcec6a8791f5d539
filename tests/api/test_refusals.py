"""Bad calls and bad models get an error that names the cause, and the next call works."""

import sys

import numpy as np
import onnx.parser
import pytest
from systems import posix_only

import anyshape

MODEL = """
<ir_version: 9, opset_import: ["" : 20]>
lookup (int32[batch, seq] ids, float[batch, depth] state, float[rows, 3] weights)
    => (float[batch, seq] found, float[batch, 3] mixed)
    <float[4] table = {10, 11, 12, 13}>
{
    found = Gather(table, ids)
    mixed = MatMul(state, weights)
}
"""


@pytest.fixture(scope="module")
def model():
    return anyshape.compile(onnx.parser.parse_model(MODEL))


def feed(**changes):
    arrays = {
        "ids": np.array([[0, 3, -1]], np.int32),
        "state": np.ones((1, 5), np.float32),
        "weights": np.ones((5, 3), np.float32),
    }
    return {name: array for name, array in (arrays | changes).items() if array is not None}


BAD_CALLS = {
    "missing input": (feed(state=None), ["state"]),
    "unknown input": (feed(extra=np.ones(1)), ["extra", "ids", "state", "weights"]),
    "rank too low": (feed(ids=np.zeros(3, np.int32)), ["ids", "batch, seq"]),
    "rank too high": (feed(state=np.ones((1, 1, 5), np.float32)), ["state", "batch, depth"]),
    "wrong fixed size": (feed(weights=np.ones((5, 4), np.float32)), ["weights", "3"]),
    "fractions for integers": (feed(ids=np.array([[0.5]])), ["ids", "int32"]),
    "too wide integers": (feed(ids=np.array([[2**32]])), ["ids", "int32"]),
    "complex for real": (feed(state=np.full((1, 5), 1j)), ["state", "float32"]),
    "text for numbers": (feed(state=np.full((1, 5), "a")), ["state", "float32"]),
    "ragged lists": (feed(ids=[[1], [1, 2]]), ["ids"]),
    "unequal inner sizes": (feed(weights=np.ones((6, 3), np.float32)), ["state", "weights"]),
    "index too high": (feed(ids=np.array([[0, 4]], np.int32)), ["ids", "Gather"]),
    "index too low": (feed(ids=np.array([[-5]], np.int32)), ["ids", "Gather"]),
}


@pytest.mark.parametrize(("arrays", "words"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_is_named_and_the_next_one_works(model, arrays, words):
    with pytest.raises(anyshape.InputError) as caught:
        model(**arrays)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value
    outputs = model(**feed())
    assert outputs["found"].tolist() == [[10, 13, 13]]
    assert outputs["mixed"].tolist() == [[5, 5, 5]]
    assert model.stats.compilations == 1


def test_too_many_positional_inputs_are_refused(model):
    with pytest.raises(anyshape.InputError, match="ids"):
        model(*feed().values(), np.ones(1))


def test_an_input_given_twice_is_refused(model):
    with pytest.raises(anyshape.InputError, match="ids"):
        model(feed()["ids"], **feed())


def test_all_unsupported_operators_are_named_at_once():
    text = """
    <ir_version: 9, opset_import: ["" : 20, "acme" : 1]>
    odd (float[n] x) => (float[n] z) { y = acme.Frobnicate(x)  r = Relu(y)  z = acme.Polish(r) }
    """
    with pytest.raises(anyshape.ModelError, match=r"(?s)(?=.*Frobnicate)(?=.*Polish)"):
        anyshape.compile(onnx.parser.parse_model(text))


@pytest.mark.parametrize("contents", [None, b"", b"no model at all"])
def test_a_file_that_is_no_model_is_named(tmp_path, contents):
    path = tmp_path / "broken.onnx"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(anyshape.ModelError, match=r"broken\.onnx"):
        anyshape.compile(path)


@pytest.mark.parametrize(
    ("option", "word"),
    [({"target": "tpu"}, "tpu"), ({"target": None}, "target"), ({"threads": -1}, "threads")],
)
def test_a_bad_option_is_named(option, word):
    with pytest.raises(anyshape.Error, match=word):
        anyshape.compile(onnx.parser.parse_model(MODEL), **option)


@posix_only  # Windows has other words for it
def test_a_path_that_cannot_be_looked_at_is_named():
    with pytest.raises(anyshape.ModelError, match=r"cannot read.*too long"):
        anyshape.compile("x" * 300)


def test_an_exported_program_needs_torch(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(anyshape.ModelError, match=r"'m\.pt2' needs torch"):
        anyshape.compile("m.pt2")


def test_errors_are_value_errors_too():
    for error in (anyshape.InputError, anyshape.ModelError):
        assert issubclass(error, anyshape.Error)
        assert issubclass(error, ValueError)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(x, at)",
        "y = GatherElements(x, at)",
        "wide = Expand(x, three) y = Gather(wide, at)",
        "wide = Expand(x, three) y = GatherElements(wide, at)",
    ],
)
def test_an_index_is_checked_even_where_every_position_holds_the_same(nodes):
    text = f"""
    <ir_version: 9, opset_import: ["" : 20]>
    same (float[1] x, int64[n] at) => (float[n] y) <int64[1] three = {{3}}> {{ {nodes} }}
    """
    model, x = anyshape.compile(onnx.parser.parse_model(text)), np.float32([5])
    with pytest.raises(anyshape.InputError, match=r"index 3 is out of range.*'at'"):
        model(x, np.int64([0, 3]))
    assert model(x, np.int64([0, -1]))["y"].tolist() == [5, 5]


def test_what_a_data_dependent_size_will_require_is_not_relied_on_before():
    """TopK needs `n` to exceed `far`, but that is only checked after the Gather has run."""
    text = """
    <ir_version: 9, opset_import: ["" : 20]>
    early (float[n] x) => (float[?] top) <int64[1] far = {50000000}, float zero = {0}>
    {
        picked = Gather(x, far)
        positive = Greater(picked, zero)
        kept = Compress(picked, positive)
        count = Shape(kept)
        more = Add(count, far)
        k = Add(more, far)
        top, places = TopK(x, k)
    }
    """
    model = anyshape.compile(onnx.parser.parse_model(text))
    with pytest.raises(anyshape.InputError, match=r"'picked'.*out of range"):
        model(np.ones(9, np.float32))
