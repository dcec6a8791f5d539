"""Fuzzes what anyshape itself parses. Any input gives a result or an `anyshape.Error`.

ANYSHAPE_FUZZ_ROUNDS multiplies the number of cases.
"""

import contextlib
import copy
import json
import os
import random

import numpy as np
import onnx
import pytest
from serving.models import LOOP, parse

import anyshape
from anyshape.api.saved import SavedProvider
from anyshape.frontends.onnx import OnnxSource, wire
from anyshape.storage.container import Container, writing

ROUNDS = int(os.environ.get("ANYSHAPE_FUZZ_ROUNDS", "1"))
WORDS = [*"()+-*/,~ \n\0.'\\²٣ſé_n", "s0", "s1", "v0", "0", "1", "64", "9" * 25, "9" * 5000, "min"]
WORDS += ["Div(", "Pow(", "Mod(", "Ceil(", "Floor(", "u0", "lambda", "None", "ﬁ", "fi", "bcast"]
ODD = [None, True, -2, -1, 0, 3, 2**63, 2**70, 1.5, float("nan"), "", "x", [], [[]], {}, {"x": 1}]
LAYERS = """g (float[n, 2, h, 4] x, int64[n] i) => (float[?, ?] y)
    <float[2, 2, 1, 1] w = {1, 2, 3, 4}, int64[2] s = {0, -1}, int64[1] k = {1}> {
    c = Conv<strides = [1, 1], pads = [0, 1, 0, 1], group = 1>(x, w)
    p = MaxPool<kernel_shape = [1, 2]>(c)  t = Transpose<perm = [0, 2, 3, 1]>(p)
    r = Reshape(t, s)  g = Gather<axis = 0>(r, i)  a = local.f(g)  y, at = TopK(a, k) }
    <domain: "local", opset_import: ["" : 20]> f (p) => (q) { q = Softmax<axis = 1>(p) }"""


def cases(count):
    return map(random.Random, range(count * ROUNDS))


def phrase(r):
    return "".join(r.choices(WORDS, k=r.choice([1, 1, 2, 3, 8])))


def changed(r, document):
    """With one value somewhere in it replaced or removed."""
    if not isinstance(document, dict | list) or not document or r.random() < 0.1:
        return r.choice([*ODD, *(phrase(r) for _ in range(8))])
    document = copy.copy(document)
    key = r.choice(list(document) if isinstance(document, dict) else range(len(document)))
    if r.random() < 0.1:
        del document[key]
    else:
        document[key] = changed(r, document[key])
    return document


def damaged(r, data):
    data = bytearray(data)
    for _ in range(r.choice([1, 1, 2])):
        place = r.randrange(len(data))
        data[place] = r.choice([0, 1, 0x7F, 0xFF, r.randrange(16), data[place] ^ 1])
    return bytes(data)


class Outcomes(set):
    """Both must be seen, or the fuzzer is not getting anywhere."""

    @contextlib.contextmanager
    def of(self, case):
        try:
            yield
            self.add("result")
        except anyshape.Error as error:
            assert str(error).isprintable()
            self.add("refusal")
        except Exception as error:
            error.add_note(f"the case: {case!r:.2000}")
            raise


@pytest.fixture
def outcomes():
    yield (seen := Outcomes())
    assert seen == {"result", "refusal"}


def test_shape_rules(outcomes):
    shape = {"inputs": [["s0", "s1"], ["v0"]], "outputs": [["Pow(s0, v0) + 1", "Div(s1, 2)"]]}
    for r in cases(3000):
        text = json.dumps(changed(r, {"shape": shape, "dtype": [0]}))
        text = text if r.random() < 0.6 else text.replace(r.choice(["s0,", "+", "2"]), phrase(r))
        with outcomes.of(text):
            shapes = anyshape.ShapeRule(text).shapes([(3, 8), (1,)], {1: [r.choice([-1, 2, 99])]})
            assert all(size >= 0 for each in shapes for size in each)


def test_the_shapes_option(outcomes):
    source = OnnxSource(parse("g (float[n, 2, m] x) => (float[?, ?, ?] y) { y = Neg(x) }"))
    for r in cases(2000):
        shapes = changed(r, {"x": ["n", None, "1~9"]})
        with outcomes.of(shapes):
            source.to_module(shapes=anyshape.api.variants.Options.of(shapes, False).shapes)


def test_size_expressions_are_python_whatever_the_names():
    model = parse("g (float[a] x, float[b] z) => (float[?] y) { y = Concat<axis = 0>(x, z, z) }")
    for r in cases(500):
        names = phrase(r), phrase(r)
        for info, name in zip(model.graph.input, names, strict=True):
            info.type.tensor_type.shape.dim[0].dim_param = name
        graph = anyshape.infer_shapes(model).graph
        x, z, y = (i.type.tensor_type.shape.dim[0].dim_param for i in (*graph.input, *graph.output))
        assert x != z or names[0] == names[1]
        values = {"__builtins__": {}, x: 5, z: 7}
        assert eval(y, values) == values[x] + 14, names


@pytest.mark.parametrize("text", [LAYERS, LOOP], ids=["layers", "loop"])
def test_damaged_onnx_files(outcomes, text):
    whole = parse(text).SerializeToString()
    for r in cases(1000):
        with outcomes.of(data := damaged(r, whole)):
            OnnxSource(data).to_module()


def test_the_walk_that_finds_weights(monkeypatch):
    monkeypatch.setattr(wire, "_SMALLEST_MAPPED_TENSOR", 16)
    model = parse(LAYERS)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(5), "mapped"))
    whole, walked = model.SerializeToString(), 0
    for r in cases(1000):
        with contextlib.suppress(ValueError):
            walked += b"the file" in wire.without_weights(memoryview(damaged(r, whole)), "the file")
    assert walked


def test_saved_files_with_a_right_checksum_and_a_wrong_manifest(outcomes, tmp_path):
    """The code in a file is trusted, so these are opened and converted, but never run."""
    model, path = parse("g (float[n, 300] x) => (float y) { y = Add(x, w) }"), tmp_path / "m"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(300, np.float32), "w"))
    anyshape.compile(model, shapes={"x": ["1~9", None]}).save(path)
    original = Container(path)
    for r in cases(700):
        with writing(path, durable=False) as writer:
            writer.add(original.data[64:])
            writer.manifest = changed(r, original.manifest)
        with outcomes.of(writer.manifest):
            provider = SavedProvider(path, None)
            for variant in provider.stored_variants():
                provider.program(variant)
            provider.source.to_module(shapes=provider.options.shapes)
