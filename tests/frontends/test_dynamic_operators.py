"""Operators that node tests only try at fixed sizes: one compilation, against onnxruntime."""

import numpy as np
import pytest
from frontends.text_models import Interpreted, counting, parse, reference_session

import anyshape

SHAPES = [(5, 3), (1, 1), (19, 2), (2, 18)]
BODIES = {
    "unique_rows": "u, first, inverse, y = Unique<axis = 0>(x)",
    "unique_columns": "y = Unique<axis = 1>(x)",
    "unique_by_appearance": "u, first, y = Unique<sorted = 0>(x)",
    "non_zero": "y = NonZero(x)",
    "compress": """s = ReduceMin<keepdims = 0>(x, one)  c = Cast<to = 9>(s)
        y = Compress<axis = 0>(x, c)""",
    "top_half": "n = Shape<start = 1>(x)  m = Add(n, one)  k = Div(m, two)  v, y = TopK(x, k)",
    "last_maximum": "y = ArgMax<axis = 1, select_last_index = 1>(x)",
    "hardmax": "y = Hardmax<axis = 0>(x)",
    "eye": "y = EyeLike<k = 1>(x)",
    "one_hot": """d = Size(x)  v = Concat<axis = 0>(one, two)  i = Cast<to = 7>(x)
        y = OneHot(i, d, v)""",
    "reverse_sequence": """s = ReduceMin<keepdims = 0>(x, one)  i = Cast<to = 7>(s)
        n = Shape<start = 1>(x)  l = Min(i, n)
        y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, l)""",
    "scan_backward": """s = ReduceSum<keepdims = 0>(x, one)
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                       scan_output_axes = [1], body = step (float[?] a, float[?] b)
                       => (float[?] c, float[?] d) { c = Sub(b, a)  d = Mul(c, b) }>(s, x)""",
    "sequence_of_rows": """s = SplitToSequence<keepdims = 0>(x)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(s)""",
    "sequence_of_columns": "s = SplitToSequence<axis = 1>(x)  y = ConcatFromSequence<axis = 0>(s)",
    "sequence_collected_by_a_loop": """s = SplitToSequence(x)  n = SequenceLength(s)
        e = SequenceEmpty()  total = ReduceSum(x)
        made, last, seen = Loop<body = step (int64 i, bool go, list, sum)
            => (bool on, longer, more, row) {
                on = Identity(go)  row = SequenceAt(s, i)  top = ReduceMax(row)
                more = Add(sum, top)  item = Mul(row, more)  longer = SequenceInsert(list, item)
            }>(n, "", e, total)
        rows = ConcatFromSequence<axis = 0, new_axis = 1>(made)  z = Add(rows, seen)
        y = Sub(z, last)""",
    "sequence_through_a_loop": """s = SequenceConstruct(x)  n = Squeeze(two)
        t = Loop<body = step (int64 i, bool go, seq(float) a) => (bool on, seq(float) b) {
          on = Identity(go)  e = SequenceAt(a, i)  d = Add(e, e)  b = SequenceInsert(a, d)
        }>(n, , s)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(t)""",
    "loop_until_done": """o = Squeeze(one)  go = Cast<to = 9>(o)
        limit = ReduceSum<keepdims = 0>(x)
        last, y = Loop<body = step (int64 i, bool c, float[?, ?] a)
                       => (bool on, float[?, ?] b, float[?, ?] e) {
          b = Add(a, x)  e = Neg(b)  f = Cast<to = 1>(i)  on = Less(f, limit)
        }>(, go, x)""",
}


def model_of(body):
    model = parse(
        f"g (float[n, m] x) => (y) <int64[1] one = {{1}}, int64[1] two = {{2}}> {{ {body} }}"
    )
    model.graph.output[0].ClearField("type")
    return model


@pytest.mark.parametrize("name", BODIES)
def test_agrees_at_every_shape(name):
    proto, rng = model_of(BODIES[name]), np.random.default_rng(0)
    model, session = anyshape.compile(proto), reference_session(proto)
    for shape in SHAPES:
        x = rng.integers(0, 3, shape).astype(np.float32)
        np.testing.assert_array_equal(model(x)["y"], session.run(None, {"x": x})[0], strict=True)
    assert (model.stats.compilations, model.stats.fallbacks) == (1, [])


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean = 3.0, scale = 2.0, seed = 1.0>(x)", 3, 2),
        ("y = RandomUniformLike<low = 1.0, high = 4.0, seed = 1.0>(x)", 2.5, 0.75**0.5),
        ("y = Bernoulli<seed = 1.0>(x)", 0.2, 0.4),
        ("y = Multinomial<sample_size = 50, seed = 1.0>(x)", 1.5, 1.25**0.5),
    ],
)
def test_random_draws_are_new_in_each_call(body, mean, deviation):
    model, x = anyshape.compile(model_of(body)), np.full((5000, 4), 0.2, np.float32)
    first, second = model(x)["y"], model(x)["y"]
    assert not np.array_equal(first, second)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], rtol=0.05)
    assert not model.stats.fallbacks


@pytest.mark.parametrize(("opset", "length"), [(23, 1), (23, "m"), (24, 1)])
def test_an_attention_mask_of_length_one_broadcasts_only_in_opset_23(opset, length):
    text = f"""g (float[1, 1, n, 2] x, float[n, {length}] mask) => (float[1, 1, n, 2] y, z)
        {{ y = Attention(x, x, x, mask)  z = Attention(x, x, x) }}"""
    x = counting(1, 1, 3, 2) / 4
    masked, plain = Interpreted(parse(text, opset))(x, counting(3, 1))
    wanted = plain if opset == 23 else np.broadcast_to(x[:, :, :1], x.shape)
    np.testing.assert_allclose(masked, wanted, rtol=1e-5)


def test_a_loop_collects_tensors_of_different_shapes():
    model = anyshape.compile(
        parse("""g (int64 n) => (y) { e = SequenceEmpty<dtype = 7>()
            s = Loop<body = step (int64 i, bool go, list) => (bool on, longer) {
                on = Identity(go)  one = Constant<value_int = 1>()  item = Range(i, n, one)
                longer = SequenceInsert(list, item) }>(n, "", e)
            y = ConcatFromSequence<axis = 0>(s) }""")
    )
    assert model(1)["y"].tolist() == [0]
    assert model(3)["y"].tolist() == [0, 1, 2, 1, 2, 2]


@pytest.mark.parametrize(
    ("node", "lists", "compilations"),
    [
        ("Tile(x, s)", [[2, 1], [1, 3]], 1),
        ("Pad(x, s)", [[0, 1, 2, 0], [1, 1, 0, 0]], 1),
        ("Reshape(x, s)", [[-1], [3, 1, 2]], 2),
        ("Expand(x, s)", [[1], [4, 1, 1]], 2),
    ],
)
def test_a_list_of_sizes_may_have_a_dynamic_length(node, lists, compilations):
    proto = parse(f"g (float[m, n] x, int64[k] s) => (y) {{ y = {node} }}")
    model, reference = anyshape.compile(proto), reference_session(proto)
    for sizes in lists:
        feed = {"x": np.arange(6, dtype=np.float32).reshape(2, 3), "s": np.int64(sizes)}
        np.testing.assert_array_equal(model(feed)["y"], reference.run(None, feed)[0], strict=True)
    assert model.stats.compilations == compilations
