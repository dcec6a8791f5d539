"""The order in which a node's shapes are found, from its fused group down to running it."""

import functools
import json
from unittest import mock

import numpy as np
import onnx
import pytest
from native import host_program

import anyshape
from anyshape import kit
from anyshape.frontends.extensions import extensions
from anyshape.frontends.onnx import OnnxSource
from anyshape.host.program import Compute
from anyshape.kit import direct
from anyshape.kit.nodes import expand_node
from anyshape.rules import graphs

X = np.array([3, 1, 3, 2, 1, 4], np.float32)


def rule(*outputs, inputs=(["s0"],), **more):
    return json.dumps({"shape": {"inputs": inputs, "outputs": outputs}, **more})


def parse(nodes, text=None, inputs="float[n] x", functions=""):
    """The rule `text` goes on every node."""
    imports = '["" : 20, "anyshape" : 1, "local" : 1]'
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: {imports}> g ({inputs}) => (y) {{ {nodes} }} {functions}"
    )
    for node in model.graph.node if text else ():
        node.attribute.append(onnx.helper.make_attribute("_inference_rule", text))
    return model


def inferred(model):
    dims = anyshape.infer_shapes(model).graph.output[0].type.tensor_type.shape.dim
    return tuple(dim.dim_param or dim.dim_value for dim in dims)


def compiled(model, shape):
    result = anyshape.compile(model)
    assert result.outputs[0].shape == inferred(model) == shape
    return result


class Halve(kit.Operator):
    """Every other element. It has only a reference."""

    name = "halve"
    inputs = (kit.Input("x"),)

    def reference(self, x):
        return x[::2]


class WithRule(Halve):
    rule = rule(["Ceil(Div(s0,2))"])


class WithFunction(Halve):
    rule = rule(["s0+100"])

    def infer(self, call):
        return [kit.TensorType(call.x.dtype, (kit.ceildiv(call.x.shape[0], 2),))]


class WithBody(Halve):
    def body(self, call):
        return [call.builder.slice(call.x, 0, 0, kit.ceildiv(call.x.shape[0], 2), 2)]


class WithKernel(WithBody):
    def kernel(self, k, call, plan):
        (result,) = k.results
        with k.tasks(1, 1), k.loop(0, result.shape[0]) as i:
            result[i] = k.reads(call.x)[2 * i]


class WithRank(Halve):
    def infer(self, call):
        return [kit.TensorType(call.x.dtype, (call.unknown_size(),))]


@pytest.fixture
def define(monkeypatch):
    """Makes a class the operator anyshape.halve, for one test."""
    return lambda definition: monkeypatch.setitem(
        extensions, "halve", functools.partial(expand_node, definition())
    )


HALVE, HALF = "y = anyshape.halve(x)", "(n + 1) // 2"
EVEN_HALF = rule(["Div(s0,2)"])


def test_the_expressions_of_a_fused_group_come_before_a_rule():
    model = compiled(parse("a = Neg(x) y = Abs(a)", rule(["s0+1"])), ("n",))
    assert model.stats.kernels == 1
    np.testing.assert_array_equal(model(X)["y"], X)


@pytest.mark.parametrize("definition", [WithFunction, WithRule])
def test_the_shape_function_comes_before_a_rule_on_the_node(define, definition):
    define(definition)
    model = compiled(parse(HALVE, rule(["s0*7"])), (HALF,))
    np.testing.assert_array_equal(model(X[:5])["y"], X[:5:2])
    np.testing.assert_array_equal(direct.run(definition(), [X])[0], X[::2])


@pytest.mark.parametrize("definition", [WithBody, WithRank, Halve])
def test_a_rule_on_the_node_comes_before_a_body_and_fresh_symbols(define, definition):
    define(definition)
    model = compiled(parse(HALVE, EVEN_HALF), ("n // 2",))
    np.testing.assert_array_equal(model(X)["y"], X[::2])
    with pytest.raises(anyshape.InputError, match=r"halve.*size"):
        model(X[:5])


@pytest.mark.parametrize("definition", [WithBody, WithKernel])
def test_a_body_comes_before_fresh_symbols(define, definition):
    define(definition)
    model = compiled(parse(HALVE), (HALF,))
    assert (model.stats.kernels, model.stats.fallbacks) == (1, [])
    np.testing.assert_array_equal(model(X[:5])["y"], X[:5:2])


@pytest.mark.parametrize("definition", [WithRank, Halve])
def test_fresh_symbols_are_bound_by_running(define, definition):
    define(definition)
    model = compiled(parse("h = anyshape.halve(x) y = Concat<axis = 0>(h, h)"), ("2*u0",))
    for count in (0, 1, 6):
        np.testing.assert_array_equal(model(X[:count])["y"], np.tile(X[:count:2], 2))
    assert (model.stats.compilations, model.stats.fallbacks) == (1, ["h"])
    np.testing.assert_array_equal(direct.run(definition(), [X])[0], X[::2])


def test_a_reference_must_tell_its_rank_and_keep_to_it(define):
    class Picky(Halve):
        def reference(self, x):
            return x[9]

    class Fickle(Halve):
        def reference(self, x):
            return x if len(x) == 2 else x[None]

    define(Picky)
    with pytest.raises(anyshape.ModelError, match=r"needs `infer`.*IndexError"):
        anyshape.compile(parse(HALVE))
    define(Fickle)
    with pytest.raises(anyshape.Error, match="rank"):
        anyshape.compile(parse(HALVE))(X)


POSITIVES = """<domain: "local", opset_import: ["" : 20]> Positives (x) => (y) {
    zero = Constant<value_float = 0.0>() kept = Greater(x, zero) y = Compress(x, kept) }"""
BRANCHES = """y = If(c) <then_branch = a () => (p) { p = Neg(x) },
    else_branch = b () => (q) { q = Concat<axis = 0>(x, x) }>"""


def test_a_rule_comes_before_a_function():
    compiled(parse("y = local.Positives(x)", functions=POSITIVES), ("u0",))
    model = compiled(
        parse("y = local.Positives(x)", rule(["s0-1"]), functions=POSITIVES), ("n - 1",)
    )
    assert model(np.float32([1, 0, 2]))["y"].tolist() == [1, 2]
    with pytest.raises(anyshape.InputError, match=r"Positives.*shape rule"):
        model(X)


def test_a_rule_comes_before_a_subgraph():
    model = compiled(parse(BRANCHES, rule([6], inputs=[]), "float[n] x, bool c"), (6,))
    np.testing.assert_array_equal(model(X, True)["y"], -X)
    np.testing.assert_array_equal(model(X[:3], False)["y"], np.tile(X[:3], 2))
    with pytest.raises(anyshape.InputError, match="shape rule"):
        model(X, False)


def test_a_rule_replaces_the_fresh_symbol_of_a_standard_operator():
    compiled(parse("y = NonZero(x)"), (1, "u0"))
    model = compiled(parse("y = NonZero(x)", rule([1, "s0"])), (1, "n"))
    assert model(X)["y"].tolist() == [[0, 1, 2, 3, 4, 5]]
    with pytest.raises(anyshape.InputError, match="shape rule"):
        model(X - 1)


def test_an_unknown_operator_gets_shapes_from_its_rule_but_does_not_compile():
    text = rule(["s0*v0", "v1"], inputs=[["s0"], ["v0", "v1"]], dtype=[9])
    model = parse("s = Shape(z) y = local.Unknown(x, s)", text, "float[n] x, float[m, 3] z")
    assert inferred(model) == ("m*n", 3)
    output = anyshape.infer_shapes(model).graph.output[0]
    assert output.type.tensor_type.elem_type == onnx.TensorProto.INT64
    with pytest.raises(anyshape.ModelError, match=r"unsupported operators: local\.Unknown"):
        anyshape.compile(model)
    with pytest.raises(anyshape.ModelError, match=r"unsupported operators: local\.Unknown"):
        anyshape.infer_shapes(parse("y = local.Unknown(x)"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (rule(["s0/2"]), "'s0/2'"),
        (rule(["s1"], inputs=[[0, "s1"]]), "too short"),
        (rule(["v0"], inputs=[["v0"]]), "integers"),
        (rule(["-s0-1"]), "negative"),
        (rule(["s0"], ["s0"]), "outputs"),
        (rule(["s0", 1]), "its shape rule says"),
        (rule(["s0"], dtype=[3]), "its shape rule says"),
    ],
)
def test_a_bad_rule_is_refused_with_its_node(define, text, message):
    define(WithBody)
    with pytest.raises(anyshape.ModelError, match=f"node 'y'.*{message}"):
        anyshape.compile(parse(HALVE, text))


class Fill(kit.Operator):
    """Ones, in whatever shape the rule on the node gives."""

    inputs = (kit.Input("x"), kit.Input("numbers", optional=True))

    def kernel(self, k, call, plan):
        (result,) = k.results
        with k.tasks(1, 1), k.vector(kit.product(result.shape)) as i:
            result[i] = 1


def test_compiled_arithmetic_agrees_with_the_rule(define):
    define(Fill)
    items = ["Pow(v0,s0)", "Mod(3-s0,v1)+9", "Div(s0,v1)*4+Ceil(Div(20,v1*v1))+20"]
    text = rule(items, inputs=[["s0"], ["v0", "v1"]])
    model = anyshape.compile(parse("y = anyshape.halve(x, k)", text, "float[n] x, int32[m] k"))
    for n, *numbers in [(0, 0, 4), (3, 2, -4, 8), (5, 3, 7), (4, -2, 1), (100, -1, 30)]:
        x, k = np.ones(n, np.float32), np.int32(numbers)
        assert [model(x, k)["y"].shape] == anyshape.ShapeRule(text).shapes([(n,), k.shape], {1: k})
    refusals = {"too short": [2], "division by zero": [2, 0], "negative": [-2, 1]}
    for message, numbers in refusals.items():
        with pytest.raises(anyshape.InputError, match=message):
            model(X[:3], np.int32(numbers))
    assert (model.stats.compilations, model.stats.fallbacks) == (1, [])


def test_a_hundred_nodes_load_one_rule_once_and_compute_its_size_once(define):
    define(Fill)
    text = rule(["Ceil(Div(s0*3,7))+Mod(s0,11)"])

    def size_arithmetic(count):
        nodes = " ".join(f"h{i} = anyshape.halve(x)" for i in range(count))
        outputs = ", ".join(f"h{i}" for i in range(count))
        model = parse(f"{nodes} y = Sum({outputs})", text)
        program = host_program(OnnxSource(model).to_module())
        assert program.launches >= count and not program.layout.fallbacks
        steps = [step for step in program.main if isinstance(step, Compute)]
        return model, [step.function for step in steps if step.function in ("floordiv", "mod")]

    graphs._loaded.cache_clear()
    with mock.patch.object(graphs, "ShapeRule", wraps=anyshape.ShapeRule) as load:
        model, many = size_arithmetic(100)
        assert many == size_arithmetic(2)[1]
        assert many.count("mod") == 1
        assert anyshape.compile(model)(X)["y"].tolist() == [100] * 9
    load.assert_called_once_with(text)
