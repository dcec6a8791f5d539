"""Where a size of 1 decides a rank, each side has a program of its own."""

import numpy as np
import pytest
from frontends.text_models import counting, parse, reference_session

import anyshape


def check(model, proto, *inputs):
    for x in inputs:
        wanted = reference_session(proto).run(None, {"x": x})
        for got, want in zip(model(x).values(), wanted, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_a_squeeze_without_axes(tmp_path):
    proto = parse("g (float[n, 1, m] x) => (y, z) { y = Squeeze(x)  z = Transpose(y) }")
    inputs = [counting(n, 1, m) for n, m in ((3, 2), (1, 2), (0, 2), (1, 1), (3, 1), (1, 5))]
    for _ in ("compiled", "cached"):
        model = anyshape.compile(proto.SerializeToString(), strict=True)
        check(model, proto, *inputs)
        assert model.stats.compilations == 4
    model.save(tmp_path / "m")
    check(loaded := anyshape.load(tmp_path / "m"), proto, *inputs)
    assert loaded.stats.compilations == 0


def test_a_squeeze_of_what_the_data_selects():
    proto = parse("g (float[n] x) => (y) { i = NonZero(x)  s = Squeeze(i)  y = Gather(x, s) }")
    check(anyshape.compile(proto), proto, *np.float32([[1, 2, 0], [0, 3, 0], [0, 0, 0]]))


def test_an_if_whose_ranks_reach_the_output():
    """PyTorch exports `squeeze(0)` so."""
    proto = parse("""g (float[n, 2] x) => (y) <int64[1] zero = {0}, int64[1] one = {1}> {
        n = Shape<end = 1>(x)  single = Equal(n, one)
        s = If(single) <then_branch = a () => (t) { t = Squeeze(x, zero) },
                        else_branch = b () => (e) { e = Identity(x) }>
        y = Neg(s)
    }""")
    check(anyshape.compile(proto), proto, counting(3, 2), counting(1, 2), counting(0, 2))


def test_a_rank_that_the_rest_cannot_take_is_the_call_s_fault():
    proto = parse("g (float[n, 2] x) => (y) { s = Squeeze(x)  y = Transpose<perm = [1, 0]>(s) }")
    with pytest.raises(anyshape.InputError, match="with n == 1"):
        anyshape.compile(proto)(counting(1, 2))


def test_a_rank_that_changes_between_iterations_is_refused():
    proto = parse("""g (float[n] x) => (y) <int64[1] zero = {0}, int64 three = {3}> {
        y = Loop<body = step (int64 i, bool go) => (bool on, float total) {
            on = Identity(go)  end = Unsqueeze(i, zero)  part = Slice(x, zero, end)
            s = Squeeze(part)  total = ReduceSum<keepdims = 0>(s)
        }>(three, "")
    }""")
    with pytest.raises(anyshape.InputError, match="changes within the call"):
        anyshape.compile(proto)(counting(5))
