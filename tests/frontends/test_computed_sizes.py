"""Sizes that a graph computes: one conversion must be right at every size."""

import itertools

import numpy as np
import pytest
from frontends.text_models import Interpreted, counting, parse, reference_session

import anyshape
from anyshape import InputError
from anyshape.primitives.control import Item

END = 2**63 - 1
BOUNDS = [-END - 1, -(2**31), -7, -3, -1, 0, 1, 2, 7, 2**31 - 1, END]


def ints(*numbers):
    return np.array(numbers, np.int64)


def sliced(x, start, end, step):
    """As Python slices, but a start before the axis is clamped to 0 in either direction."""
    return x[max(start, -len(x)) : end : step]


def reads_sizes_from_data(model):
    return any(isinstance(node.op, Item) for node in model.module.graph.nodes)


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2, END, -END])
def test_slice_with_constant_bounds(step):
    for start, end in itertools.product(BOUNDS, repeat=2):
        model = Interpreted(
            parse(f"""g (float[n] x) => (float[?] y)
            <int64[1] a = {{{start}}}, int64[1] b = {{{end}}}, int64[1] c = {{{step}}}>
            {{ y = Slice(x, a, b, , c) }}""")
        )
        for x in map(counting, (0, 1, 2, 3, 8)):
            np.testing.assert_array_equal(model(x)[0], sliced(x, start, end, step))
        assert model.general_calls == 0


def test_slice_with_bounds_from_data():
    model = Interpreted(
        parse("""g (float[n] x, int64[1] a, int64[1] b, int64[1] c) => (float[?] y)
        { y = Slice(x, a, b, , c) }""")
    )
    for length, start, end, step in itertools.product((0, 1, 4), BOUNDS, BOUNDS, (1, 3, -1, -2)):
        x = counting(length)
        (y,) = model(x, ints(start), ints(end), ints(step))
        np.testing.assert_array_equal(y, sliced(x, start, end, step))
    with pytest.raises(InputError, match="step cannot be 0"):
        model(x, ints(0), ints(1), ints(0))


@pytest.mark.parametrize("allowzero", [0, 1])
def test_reshape_to_a_shape_from_data(allowzero):
    proto = parse(f"""g (float[a, b] x, int64[3] s) => (float[?, ?, ?] y)
        {{ y = Reshape<allowzero = {allowzero}>(x, s) }}""")
    model = Interpreted(proto)
    for shape in [(2, 3), (0, 3), (6, 1)]:
        for target in itertools.product((-2, -1, 0, 1, 2, 3), repeat=3):
            x = counting(*shape)
            copied = [*shape, None]
            meant = [
                o if t == 0 and not allowzero else t for t, o in zip(target, copied, strict=True)
            ]
            if None in meant:
                continue
            try:
                expected = None if -2 in meant else x.reshape(meant)
            except ValueError:
                expected = None
            if expected is None:
                with pytest.raises(InputError, match="Reshape"):
                    model(x, ints(*target))
            else:
                np.testing.assert_array_equal(model(x, ints(*target))[0], expected, strict=True)


def test_a_computed_target_of_zero_copies_the_size():
    model = Interpreted(
        parse("""g (float[a, b] x, float[c] like) => (float[?, ?] y) <int64[1] rest = {-1}>
        { s = Shape(like)  t = Concat<axis = 0>(s, rest)  y = Reshape(x, t) }""")
    )
    assert model(counting(2, 6), counting(4))[0].shape == (4, 3)
    assert model(counting(2, 6), counting(0))[0].shape == (2, 6)
    assert model.general_calls == 1


def test_minus_one_is_known_for_an_empty_batch():
    model = Interpreted(
        parse("""g (float[batch, seq, 6] x) => (float[?, ?, ?] y) <int64[3] t = {0, -1, 2}>
        { y = Reshape(x, t) }""")
    )
    assert model.output_shapes == [["batch", "3*seq", "2"]]
    assert model(counting(0, 5, 6))[0].shape == (0, 15, 2)


@pytest.mark.parametrize(
    ("steps", "stays_symbolic"),
    [
        ("q = Div(f, seven)  r = Ceil(q)", True),
        ("q = Div(f, seven)  r = Floor(q)", True),
        ("d = Sub(f, seven)  r = Div(d, three)", True),
        ("d = Sub(f, three)  q = Div(d, seven)  e = Add(q, three)  r = Floor(e)", True),
        ("r = Mul(f, quarters)", True),
        ("q = Div(f, quarters)  m = Max(q, three)  r = Ceil(m)", True),
        ("r = Mul(f, tenths)", False),
        ("q = Div(f, seven)  r = Mul(q, seven)", False),
        ("r = Sqrt(f)", False),
    ],
)
def test_sizes_through_floats_round_as_the_floats_do(steps, stays_symbolic):
    proto = parse(f"""g (float[n] x) => (int64[1] size, float[?] filled)
        <float seven = {{7}}, float three = {{3}},
         float quarters = {{0.75}}, float tenths = {{0.7}}>
        {{ s = Shape(x)  f = Cast<to = 1>(s)  {steps}  size = Cast<to = 7>(r)
          count = Abs(size)  filled = ConstantOfShape(count) }}""")
    model, session = Interpreted(proto), reference_session(proto)
    assert reads_sizes_from_data(model) != stays_symbolic
    for length in [*range(130), 2**21 - 1, 2**24 + 1, 2**24 + 3]:
        x = np.zeros(length, np.float32)
        size, filled = model(x)
        assert size == session.run(["size"], {"x": x})[0]
        assert len(filled) == abs(size)


def test_sizes_read_from_one_tensor_stay_related():
    model = Interpreted(
        parse("""g (int64[1] n) => (float[?] a, float[?] b) <int64[1] one = {1}>
        { a = ConstantOfShape(n)  m = Add(n, one)  b = ConstantOfShape(m) }""")
    )
    assert model.output_shapes == [["u0"], ["u0 + 1"]]
    with pytest.raises(InputError, match="cannot be negative"):
        model(ints(-1))


def test_a_size_from_data_stays_symbolic_through_narrower_types():
    model = anyshape.compile(
        parse("""g (int64[1] n) => (float[?] a, float[?] b) {
          a = ConstantOfShape(n)
          s = Shape(a)  narrow = Cast<to = 6>(s)  f = Cast<to = 1>(narrow)  back = Cast<to = 7>(f)
          b = ConstantOfShape(back)
        }""")
    )
    assert [output.shape for output in model.outputs] == [("u0",), ("u0",)]
    assert (model(ints(5))["b"].shape, model.stats.compilations) == ((5,), 1)
    assert (model(ints(2**24 + 1))["b"].shape, model.stats.compilations) == ((2**24,), 2)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_from_data(mode):
    model = Interpreted(
        parse(f'g (float[n] x, int64[2] p) => (float[?] y) {{ y = Pad<mode = "{mode}">(x, p) }}')
    )
    for length, before, after in itertools.product((3, 5), (-1, 0, 2, 7), (-1, 0, 1, 9)):
        x = counting(length) + 1
        kept = x[max(-before, 0) : length - max(-after, 0)]
        expected = np.pad(kept, (max(before, 0), max(after, 0)), mode)
        np.testing.assert_array_equal(model(x, ints(before, after))[0], expected)


def test_a_rank_that_depends_on_a_size_for_a_few_nodes():
    model = Interpreted(
        parse("""g (float[n, k] x) => (float[?] y) <int64[1] one = {1}, int64[1] flat = {-1}> {
          k = Shape<start = 1>(x)
          single = Equal(k, one)
          z = If(single) <then_branch = a () => (float[?] s) { s = Squeeze(x, one) },
                          else_branch = b () => (float[?, ?] s) { s = Identity(x) }>
          t = Transpose(z)
          y = Reshape(t, flat)
        }""")
    )
    for x in (counting(3, 1), counting(3, 2), counting(1, 4)):
        np.testing.assert_array_equal(model(x)[0], x.T.ravel())
    assert model.general_calls == 0
