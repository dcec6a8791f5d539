"""Beyond each limit comes a refusal, in a process whose memory and CPU time are capped."""

import cProfile
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from native import host_program
from serving.children import in_child
from serving.models import compiled, parse
from systems import linux_only, posix_only

import anyshape
from anyshape import InputError, ModelError
from anyshape.frontends.onnx import OnnxSource

ONE = np.ones(1, np.float32)


def listed(pattern, count):
    return ", ".join(pattern.format(i) for i in range(count))


def filled(shape, nodes):
    return f"""g (float[n] x) => (float y) <int64[{len(shape)}] s = {{{str(shape)[1:-1]}}}>
        {{ c = ConstantOfShape(s)  {nodes} }}"""


def functions(depth, body):
    head = '<domain: "local", opset_import: ["" : 20, "local" : 1]>'
    rest = (f"{head} f{i + 1} (p) => (q) {{ {body.format(i)} }}" for i in range(depth))
    main = f"g (float[n] x) => (float y) {{ y = local.f{depth}(x) }}"
    return " ".join([main, head, "f0 (p) => (q) { q = Sin(p) }", *rest])


def nested_loops(depth):
    body = "r0 = Concat<axis = 0>(s0, x)"
    for d in range(depth):
        head = f"b (int64 i, bool c, float[?] s{d}) => (bool c, float[?] r{d})"
        body = f"r{d + 1} = Loop(m, , s{d + 1}) <body = {head} {{ {body} }}>"
    return f"g (float[n] x, int64 m) => (float r{depth}) {{ s{depth} = Neg(x)  {body} }}"


def padded(rank):
    return f"""g (float[{listed("a{}", rank)}] x) => (float y)
        <int64[{2 * rank}] pads = {{{listed("1", 2 * rank)}}}> {{ y = Pad(x, pads) }}"""


def expanded(rank, nodes):
    head = f"g (float[1] x, int64[{rank}] s) => (float y) <int64[1] one = {{1}}>"
    return f"{head} {{ e = Expand(x, s)  {nodes} }}"


MODELS = {
    "rank 65": f"g (float[{listed('1', 65)}] x) => (float y) {{ y = Relu(x) }}",
    r"'c'.*2\^48 elements": filled([2**32, 2**32], "y = ReduceSum(c)"),
    "do not fit in memory": filled([2**17, 2**17], "y = MatMul(x, c)"),
    "too large to compute": filled([2**28], "k = Cast<to = 7>(c)  y = ReduceSum(x, k)"),
    "functions inlined": functions(40, "t = local.f{0}(p)  q = local.f{0}(t)"),
    "nests .* too deeply": functions(2000, "q = local.f{0}(p)"),
    "loops around it": nested_loops(20),
    "size expression is too large": padded(20),
    "a sequence of": """g (float[2000000000] x) => (float y) <int64 zero = {0}>
        { s = SplitToSequence(x)  y = SequenceAt(s, zero) }""",
}
CALLS = [
    ("be allocated", expanded(2, "y = Neg(e)"), [2**16, 2**16]),
    ("be allocated", expanded(1, "y, i = TopK(e, s)"), [2**44]),
    (r"\(Expand\).*2\^48", expanded(2, "y = ReduceSum(e)"), [2**32, 2**32]),
    ("NumPy has no array", expanded(3, "y = Neg(e)"), [0, 2**40, 2**40]),
    (r"\(Pad\)", "g (float[n] x, int64[2] s) => (float y) { y = Pad(x, s) }", [2**63 - 1] * 2),
    (
        r"\(Range\)",
        "g (float[n] x, int64 s) => (int64 y) <int64 one = {1}> { y = Range(one, s, one) }",
        2**63 - 1,
    ),
]


def meet_each_limit():
    import resource

    compiled(padded(1))  # the imports are not under test
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    for words, text in MODELS.items():
        with pytest.raises(ModelError, match=words):
            compiled(text)
    sparse = parse("g (float[n] x) => (float y) { y = Add(x, w) }")
    parts = onnx.numpy_helper.from_array(ONE, "w"), onnx.numpy_helper.from_array(np.int64([0]))
    sparse.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2**40]))
    with pytest.raises(ModelError, match="memory"):
        anyshape.compile(sparse)
    for words, text, sizes in CALLS:
        model = compiled(text)
        with pytest.raises(InputError, match=words):
            model(ONE, sizes)
        assert model(ONE, np.ones_like(sizes))["y"].size <= 3
    with pytest.raises(InputError, match="be allocated"):
        anyshape.ops.gather(np.zeros((1, 2**20)), np.zeros(2**20, np.int32))


@linux_only
def test_each_limit_is_a_refusal():
    in_child(meet_each_limit)


@pytest.mark.parametrize("graph", ["chain", "fan_out", "distinct_layers", "size_arithmetic"])
@posix_only  # as the benchmark is
def test_the_work_of_compiling_is_near_linear(graph):
    """Function calls up to the host program are counted, since times would vary."""
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "serving.py"))
    counts = []
    for nodes in (10, 50, 400):  # the first fills what is cached
        source = OnnxSource(benchmark["parsed"](benchmark[graph](nodes)))
        with cProfile.Profile() as profile:
            host_program(source.to_module())
        counts.append(sum(entry.callcount for entry in profile.getstats()))
    assert counts[2] < 11 * counts[1]


def test_the_caller_does_the_work_where_no_thread_can_start():
    with mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start new thread")):
        model = compiled(padded(1), threads=10**9)
        assert model(np.ones(10**6, np.float32))["y"].sum() == 10**6


def test_what_is_within_the_limits_runs():
    model = compiled(f"g (float[n, {listed('1', 63)}] x) => (float y) {{ y = Relu(x) }}")
    assert model(-np.ones((1,) * 64, np.float32))["y"].item() == 0
    assert compiled(nested_loops(5))(ONE, 1)["r5"].tolist() == [-1, 1]


def test_a_bad_constant_index_refuses_only_the_calls_that_reach_it():
    model = compiled("""g (float[n] x, bool c) => (float[n] y)
        <int64 far = {7000}, float zero = {0}, float end = {5000}, float one = {1}> {
        table = Range(zero, end, one)
        y = If(c) <then_branch = a () => (float[n] r) { v = Gather(table, far)  r = Add(x, v) },
                   else_branch = b () => (float[n] r) { r = Neg(x) }> }""")
    assert model(ONE, False)["y"].tolist() == [-1]
    with pytest.raises(InputError, match="index 7000"):
        model(ONE, True)


def test_an_impossible_loop_body_refuses_only_the_calls_that_enter_it():
    model = compiled("""g (float[3] x, int64 count) => (float[3] y, float[?, 3] z)
        <float[2] pair = {1, 2}> { y, z = Loop(count, , x) <body = b
        (int64 i, bool c, float[3] s) => (bool c, float[3] r, float[3] q)
        { r = Add(s, pair)  q = Neg(r) }> }""")
    y, z = model([1.0, 2, 3], 0).values()
    assert (y.tolist(), z.shape) == ([1, 2, 3], (0, 3))
    with pytest.raises(InputError, match="cannot run"):
        model([1.0, 2, 3], 1)


def test_no_index_is_checked_against_an_empty_axis_for_an_empty_result():
    model = compiled("""g (float[n, m] x, int64[1, 1] i) => (float[n, m] y, float[n, m] z)
        { s = Shape(x)  e = Expand(i, s)  g = GatherElements<axis = 1>(x, e)
          y = Softmax<axis = 0>(g)  z = Exp(g) }""")
    assert model(np.ones((2, 0), np.float32), [[0]])["y"].shape == (2, 0)


def test_one_hot_wraps_negative_indices_in_every_opset():
    text = """g (int64[n] i) => (float[n, 3] y) <int64 depth = {3}, float[2] pair = {0, 1}>
        { y = OneHot(i, depth, pair) }"""
    assert anyshape.compile(parse(text, 9))([-1, -4])["y"].tolist() == [[0, 0, 1], [0, 0, 0]]
