"""Model files, good and bad, and the types of their inputs."""

import mmap
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from frontends.text_models import Interpreted, counting, parse
from systems import needs_links

import anyshape
from anyshape import InputError, ModelError
from anyshape.errors import UnsupportedError
from anyshape.frontends.onnx import OnnxSource, reference_page, support
from anyshape.frontends.source import NeedsValuesError
from anyshape.primitives.control import Fallback

WEIGHT = counting(30, 20)


def save_with_external_weight(folder):
    model = parse("g (float[n, 30] x) => (float[n, 20] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


@needs_links
def test_external_weights_are_mapped_through_links(tmp_path):
    path = save_with_external_weight(tmp_path / "snapshot")
    for file in list(path.parent.iterdir()):
        file.symlink_to(file.rename(tmp_path / f"blob-of-{file.name}"))
    weight = OnnxSource(path).convert().values["w"].constant
    np.testing.assert_array_equal(weight, WEIGHT)
    assert not weight.flags.owndata and not weight.flags.writeable


def test_weights_inside_a_large_file_are_mapped(tmp_path):
    table = counting(2100, 2100)
    model = parse("g (int64[n] x) => (float[n, ?] y) { rows = Gather(t, x)  y = Add(rows, w) }")
    for name, array in {"t": table, "w": table[1]}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        model.graph.initializer[-1].data_location = onnx.TensorProto.DEFAULT
    onnx.save(model, path := tmp_path / "model.onnx")
    source = OnnxSource(path)
    owner = source.convert().values["t"].constant
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)
    assert source.load() == model
    np.testing.assert_array_equal(anyshape.compile(path)([5, 0])["y"], table[[5, 0]] + table[1])
    (cut := tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="cut short"):
        OnnxSource(cut)


@pytest.mark.parametrize("location", ["../weights", "inner/../../weights", "{folder}/weights"])
def test_external_weights_outside_the_folder_are_refused(tmp_path, location):
    path = save_with_external_weight(tmp_path / "model")
    (path.parent / "weights").rename(tmp_path / "weights")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        OnnxSource(path).to_module()


def test_missing_or_short_external_weights_are_named(tmp_path):
    path = save_with_external_weight(tmp_path / "model")
    with pytest.raises(ModelError, match="give the model by its path"):
        OnnxSource(path.read_bytes()).to_module()
    (path.parent / "weights").write_bytes(bytes(8))
    with pytest.raises(ModelError, match="'weights' has 8 bytes"):
        OnnxSource(path).to_module()
    (path.parent / "weights").unlink()
    with pytest.raises(ModelError, match="tensor 'w' cannot be read"):
        OnnxSource(path).to_module()


def test_a_file_that_changes_is_not_converted_again(tmp_path):
    path = save_with_external_weight(tmp_path / "model")
    source = OnnxSource(path)
    source.to_module()
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), path)
    with pytest.raises(ModelError, match="has changed"):
        source.to_module(general=True)


@pytest.mark.parametrize("data", [b"", b"hello, world", b"PK\x03\x04", b"version https://git-lfs"])
def test_other_files_are_refused_in_one_line(tmp_path, data):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=r"\A[^\n]*not an ONNX model[^\n]*\Z"):
        OnnxSource(tmp_path / "model.onnx")


def test_unsorted_nodes_are_sorted():
    model = Interpreted(parse("g (float[n] x) => (float[n] z) { z = Add(y, x)  y = Mul(x, x) }"))
    assert model(counting(3))[0].tolist() == [0, 2, 6]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(z)  z = Neg(y)", "depends on its own output"),
        ("y = Neg(x)  y = Abs(x)", "'y' is defined twice"),
        ("y = Add(x, ghost)", "node 'y' (Add): nothing defines 'ghost'"),
        ("y = Add(x)", "input 1 is missing"),
        ("y = Concat(x, x)", "the attribute 'axis' is missing"),
        ("y = Softmax<axis = 1.5>(x)", "the attribute 'axis' must be INT"),
        ("y = Softmax<axis = 3>(x)", "there is no axis 3 in rank 1"),
        ("y = DepthToSpace<blocksize = 2>(x)", "malformed for float32[n]"),
        ("s = Shape(x)  y = Add(x, s)", "one dtype, not float32 and int64"),
    ],
)
def test_malformed_graphs_are_explained(nodes, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        Interpreted(parse(f"g (float[n] x) => (float[n] y) {{ {nodes} }}"))


def test_all_unsupported_operators_are_named_at_once():
    model = parse("""g (float[n] x, bool c) => (float[n] y) {
          a = local.First(x)
          b = local.wrapper(a)
          y = If(c) <then_branch = t () => (float[n] r) { r = local.Second(b) },
                     else_branch = e () => (float[n] r) { r = Identity(b) }>
        }
        <domain: "local", opset_import: ["" : 20]> wrapper (p) => (q) { q = Third(p) }""")
    with pytest.raises(UnsupportedError, match=r"Third.*local.First, local.Second"):
        Interpreted(model)


def test_local_functions_take_attributes_and_defaults():
    model = Interpreted(
        parse("""g (float[n] x) => (float[n] a, float[n] b) {
          a = local.leak<slope = 0.5>(x)
          b = local.leak(x)
        }
        <domain: "local", opset_import: ["" : 20]>
        leak <slope: float = 0.25> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }""")
    )
    assert [y.tolist() for y in model(np.float32([-4, 1]))] == [[-2, 1], [-1, 1]]


def test_a_rare_operator_is_a_named_fallback():
    model = Interpreted(parse("g (float[n, 2, 2] x) => (float[n] y) { [volume] y = Det(x) }"))
    ops = [node.op for node in model.module.graph.nodes]
    assert [op.name for op in ops if isinstance(op, Fallback)] == ["volume"]
    assert model.output_shapes == [["n"]]
    np.testing.assert_allclose(model(counting(3, 2, 2))[0], -2, rtol=1e-5)


def test_axes_from_an_input_ask_for_its_values():
    proto = parse("""g (float[a, b] x, int64[1] axis) => (float[?] y)
        { negated = Neg(axis)  y = ReduceSum<keepdims = 0>(x, negated) }""")
    with pytest.raises(NeedsValuesError) as raised:
        Interpreted(proto)
    assert raised.value.names == ("axis",)
    model = Interpreted(proto, pinned={"axis": np.array([1])})
    assert model(counting(2, 3))[0].tolist() == [3, 12]


def test_dimension_names_become_identifiers():
    proto = parse("""g (float[n, "past + 1", ?, -1] x, float[n, "past + 1", "?", lambda] y)
        => (float[?, ?, ?, ?] z) { z = Add(x, y) }""")
    assert [str(declared) for declared in OnnxSource(proto).signature().values()] == [
        "float32[n, past_1, x_2, x_3]",
        "float32[n, past_1, y_2, lambda_]",
    ]
    x, y = OnnxSource(proto).to_module(general=True).input_types
    assert len({*x.shape, *y.shape}) == 8


def test_shapes_renames_fixes_bounds_and_frees():
    proto = parse("g (float[1, c, h, 8] x) => (float[1, c, h, 8] y) { y = Relu(x) }")
    model = Interpreted(proto, shapes={"x": ["batch", 3, "1~4", -1]})
    assert model.output_shapes == [["batch", "3", "h", "x_3"]]
    assert model(counting(2, 3, 4, 5))[0].shape == (2, 3, 4, 5)
    for height in (0, 5):
        with pytest.raises(InputError, match="input 'x': shapes= bounds axis 2"):
            model(counting(2, 3, height, 5))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": [-1, 2, 3]}, "cannot be freed: node 'flatten' (Reshape) needs it to be 1"),
        ({"z": [1]}, "the inputs are ['x']"),
        ({"x": [1, 2]}, "2 axes, but it has 3"),
        ({"x": [1, 2, "9~3"]}, "axis 2 of shapes['x']"),
        ({"x": [1, 2, -2]}, "axis 2 of shapes['x']"),
        ({"x": "abc"}, "must be a list"),
    ],
)
def test_shapes_that_cannot_be_granted_are_explained(shapes, message):
    proto = parse("""g (float[1, 2, 3] x) => (float[1, 6] y) <int64[2] s = {1, 6}>
        { r = Relu(x)  [flatten] y = Reshape(r, s) }""")
    with pytest.raises(ModelError, match=re.escape(message)):
        Interpreted(proto, shapes=shapes)


def test_what_a_later_opset_adds_to_an_operator_is_refused(monkeypatch):
    monkeypatch.setattr(support, "_KNOWN_OPSET", 17)
    text = """g (float[n] x) => (float[?] y) <float[1] s = {2}, int64[2] p = {1, 1},
        int64[1] a = {0}> { r = Resize<antialias = %d>(x, "", s)  y = Pad(r, p%s) }"""
    assert Interpreted(parse(text % (0, "")))(counting(3))[0].shape == (8,)
    message = "Pad with input 3, Resize with the attribute 'antialias'"
    with pytest.raises(UnsupportedError, match=message):
        Interpreted(parse(text % (1, ', "", a')))


def test_operands_of_opset_6_may_lie_along_the_channels():
    model = parse(
        """g (float[n, 3, 3] x, float[3] c) => (float[n, 3, 3] y, float[n, 3, 3] z)
        { y = PRelu(x, c)  z = Pow<broadcast = 1, axis = 1>(x, c) }""",
        opset=6,
    )
    x, c = -counting(2, 3, 3), counting(3)
    np.testing.assert_allclose(Interpreted(model)(x, c), [x * c[:, None], x ** c[:, None]])


def test_the_operator_page_is_current():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")
    if f"onnx {'.'.join(onnx.__version__.split('.')[:2])} " not in page:
        pytest.skip("the page lists the operators of another version of onnx")
    assert page == reference_page.render()
