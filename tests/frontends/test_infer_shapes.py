"""The inferred expressions must equal the sizes that onnxruntime produces."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from frontends.text_models import parse, reference_session

from anyshape.frontends.onnx import infer_shapes

CASES = sorted(Path(__file__).with_name("cases").glob("*.json"))


def dimensions(infos):
    return {
        info.name: [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]
        for info in infos
    }


def bind(names, shapes, arrays):
    """Gives each lone name the first size that it meets. False if a later one differs."""
    return all(
        names.setdefault(dimension, size) == size
        for tensor, shape in shapes.items()
        for dimension, size in zip(shape, arrays[tensor].shape, strict=True)
        if isinstance(dimension, str) and dimension.isidentifier()
    )


def session_for_every_tensor(model):
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    graph = exposed.graph
    del graph.value_info[:], graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=y) for node in graph.node for y in node.output)
    return reference_session(exposed), [output.name for output in graph.output]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_expressions_equal_the_real_sizes(path):
    case = json.loads(path.read_text(encoding="utf-8"))
    model = onnx.parser.parse_model(case["model"])
    graph = infer_shapes(model).graph
    inferred = dimensions([*graph.value_info, *graph.output])
    session, tensors = session_for_every_tensor(model)
    checked = 0
    for call in (call for call in case["calls"] if "outputs" in call):
        specs = call["inputs"].items()
        feed = {name: np.array(s["data"], s["dtype"]).reshape(s["shape"]) for name, s in specs}
        names = {"bcast": lambda a, b: b if a == 1 else a}
        inputs = {name: shape for name, shape in dimensions(graph.input).items() if name in feed}
        if not bind(names, inputs, feed):  # axes of one name differ
            continue
        real = dict(zip(tensors, session.run(None, feed), strict=True))
        assert bind(names, {name: inferred[name] for name in tensors}, real)
        for name in tensors:
            assert tuple(eval(str(size), names) for size in inferred[name]) == real[name].shape
        checked += 1
    assert checked


def test_later_requirements_simplify_earlier_shapes():
    model = parse("""g (float[past] a, float[seq] b, float[512] table) => (float[?] y)
        <int64[1] zero = {0}, int64[1] end = {9999}, int64[1] two = {2}> {
          n = Shape(b)
          rows = Slice(table, zero, n)
          placed = Add(b, rows)
          joined = Concat<axis = 0>(a, placed)
          y = Slice(b, zero, end, zero, two)
          found = NonZero(joined)
        }""")
    before = model.SerializeToString()
    graph = infer_shapes(model).graph
    assert dimensions([*graph.value_info, *graph.output]) == {
        "n": [1],
        "rows": ["seq"],
        "placed": ["seq"],
        "joined": ["past + seq"],
        "found": [1, "u0"],
        "y": ["(seq + 1) // 2"],
    }
    assert model.SerializeToString() == before


def test_external_weights_need_not_be_loaded(tmp_path):
    model = parse("g (float[n, 30] x) => (float[?, ?] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((30, 20), "f"), "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    unloaded = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    assert dimensions(infer_shapes(unloaded).graph.output) == {"y": ["n", 20]}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MaxPool<kernel_shape = [3], strides = [2]>(x)",
        "s = Neg(k)  y = Slice(x, s, end, two)",
        "t = Concat<axis = 0>(one, k, minus)  y = Reshape(x, t)",
    ],
    ids=["short pool", "last k", "copied size"],
)
def test_expressions_hold_where_the_first_program_does_not(nodes):
    model = parse(f"""g (float[1, 2, n] x, float[k] other) => (y)
        <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] minus = {{-1}}, int64[1] end = {{99}}>
        {{ k = Shape(other)  {nodes} }}""")
    shape = dimensions(infer_shapes(model).graph.output)["y"]
    for n, k in ((7, 2), (2, 0), (3, 1)):
        feed = {"x": np.ones((1, 2, n), "f"), "other": np.ones(k, "f")}
        (y,) = reference_session(model).run(None, feed)
        assert tuple(eval(str(size), {"n": n, "k": k}) for size in shape) == y.shape


def test_a_rank_that_depends_on_the_call_is_left_open():
    model = parse("""g (float[n, 1, 3] x) => (y, z) <int64[1] flat = {-1}> {
        y = Squeeze(x)  z = Reshape(y, flat)
    }""")
    y, z = infer_shapes(model).graph.output
    assert not y.type.tensor_type.HasField("shape")
    assert dimensions([z]) == {"z": ["3*n"]}
