"""Operators of the kit as nodes of the ONNX domain `anyshape`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import anyshape

VECTORS = [
    case
    for path in sorted(Path(__file__).with_name("vectors").glob("*.json"))
    for case in json.loads(path.read_text("utf-8"))
]


def tensor(spec):
    dtype = ml_dtypes.bfloat16 if spec["dtype"] == "bfloat16" else spec["dtype"]
    return np.array(spec["data"]).astype(dtype).reshape(spec["shape"])


def model_of(case, arrays):
    """One node, with a symbol for each axis."""
    definition = getattr(anyshape.ops, case["op"]).definition
    names = [declared.name if declared.name in arrays else "" for declared in definition.inputs]
    node = helper.make_node(case["op"], names, definition.outputs, domain="anyshape")
    for name, value in case["attrs"].items():
        if value is not None:
            kind = onnx.AttributeProto.INTS if isinstance(value, list) else None
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
        )
        for name, x in arrays.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in definition.outputs]
    graph = helper.make_graph([node], "vector", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("anyshape", 1)])


def parse(text):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 20, "anyshape" : 1]> {text}'
    )


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
def test_vector(case):
    arrays = {name: tensor(spec) for name, spec in case["inputs"].items()}
    if "refused" in case:
        with pytest.raises(ValueError, match=rf"\({case['op']}\).*{case['refused']}") as refusal:
            anyshape.compile(model_of(case, arrays))(arrays)
        assert isinstance(refusal.value, anyshape.Error)
        return
    model = anyshape.compile(model_of(case, arrays))
    tolerance = 0 if case["op"] == "moe_init_routing" else 1e-5
    for got, spec in zip(model(arrays).values(), case["outputs"], strict=True):
        want, rows = tensor(spec), slice(spec["valid_rows"])
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(
            got[rows].astype(float), want[rows].astype(float), *[tolerance] * 2
        )
    assert not model.stats.fallbacks


def test_an_attribute_that_varies_may_be_an_input():
    model = anyshape.compile(
        parse("""g (float[nodes, 2] x, int64[edges] source, int64[edges] target) => (y) {
            count = Shape<end = 1>(x)
            messages = Gather(x, source)
            means = anyshape.scatter_mean(messages, target, "", count)
            y = Add(x, means) }""")
    )
    assert model.outputs[0].shape == ("nodes", 2)
    x = np.float32([[1, 2], [3, 4], [5, 6]])
    assert model(x, [0, 2], [1, 1])["y"].tolist() == [[1, 2], [6, 8], [5, 6]]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("scatter_mean<axis = 0>(x, i)", "no attribute axis"),
        ('scatter_mean<dim = "0">(x, i)', "dim must be of type int"),
        ("scatter_mean<dim = [0.5]>(x, i)", "dim cannot be of type FLOATS"),
        ("scatter_mean(x)", "input index is required"),
        ("scatter_mean(x, i, x, k, k)", "there are 5 inputs"),
        ('scatter_mean(x, i, "", i)', "dim_size must be one integer"),
        ('scatter_mean<dim_size = 1>(x, i, "", k)', "both"),
        ("scatter_mean_grad(x, i, x)", "attribute dim is required"),
        ("scatter_median(x, i)", r"unsupported operators: anyshape\.scatter_median"),
    ],
)
def test_a_malformed_node_is_refused(node, message):
    with pytest.raises(anyshape.ModelError, match=message):
        anyshape.compile(
            parse(f"g (float[n] x, int64[n] i, int64 k) => (y) {{ y = anyshape.{node} }}")
        )


PLUGIN = """
from anyshape import kit

@kit.register
class scaled(kit.Operator):
    name = "scaled"
    inputs = (kit.Input("x"),)
    attributes = (kit.Attribute("by", float, 1.0),)

    def body(self, call):
        return [call.builder.mul(call.x, call.by)]

    def reference(self, x, by):
        return x * by
"""
USER = """
import sys, onnx, anyshape

def compiled(nodes):
    header = '<ir_version: 10, opset_import: ["" : 20, "anyshape" : 1]>'
    text = f"{header} g (float[n] x, int64[n] i) => (y) {{ {nodes} }}"
    return anyshape.compile(onnx.parser.parse_model(text))

compiled("y = Neg(x)")
print("anyshape.ops" in sys.modules)
print(compiled("y = anyshape.scatter_mean(x, i)")([1, 2], [0, 0])["y"], "plugin" in sys.modules)
model = compiled("a = Neg(x) b = anyshape.scaled<by = 3.0>(a) y = Relu(b)")
print(model([-1, 2], [0, 0])["y"], model.stats.kernels, model.stats.fallbacks)
"""


def install(folder, entries, **modules):
    info = folder / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[anyshape.operators]\n{entries}\n")
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(text)


def test_an_entry_point_is_loaded_on_demand_and_its_body_fuses(tmp_path):
    install(tmp_path, "broken = no_such_module\neverything = plugin", plugin=PLUGIN)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", USER],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == ["False", "[1.5] False", "[3. 0.] 1 []"], done.stderr


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("mine = raising", r"'mine = raising' of plugin cannot be loaded \(KeyError: 'oops'\)"),
        ("other = raising", "'other = raising' of plugin cannot be loaded"),
        ("mine = json:loads", "'mine = json:loads' of plugin does not pass it to kit.register"),
    ],
)
def test_a_broken_entry_point_is_named(tmp_path, monkeypatch, entry, message):
    install(tmp_path, entry, raising="raise KeyError('oops')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(anyshape.ModelError, match=rf"anyshape\.mine: the entry point {message}"):
        anyshape.compile(parse("g (float[n] x) => (y) { y = anyshape.mine(x) }"))
