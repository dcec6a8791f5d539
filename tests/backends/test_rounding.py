"""Lower precisions on every instruction set that this machine has, with fenced buffers."""

import numpy as np
import pytest
from native import EVERY_DOT, Native, launched, weights

from anyshape.graph.dtypes import INT8, INT16, UINT8
from anyshape.loops import AttentionKernel, MatmulKernel
from anyshape.loops.weight_formats import NIBBLES
from anyshape.passes.precision.nibbles import decode_nibbles, encode_nibbles
from anyshape.primitives import interpret
from anyshape.primitives.row_quantization import QuantizeRows, Rotate, RowScales

BOUNDS = {"half": 1.5e-3, "int8": 0.02, "int4": 0.11}
RNG = np.random.default_rng(0)


def awkward_rows(length):
    """Normal numbers, outliers, a constant, huge and tiny numbers; then zeros, NaN and infinity."""
    x = RNG.standard_normal((10, length), np.float32)
    x[1, ::97] *= 300
    x[2, 5] = -1e6
    x[3] = 1
    x[4] *= 1e30
    x[5] *= 1e-25
    x[6], x[7, 3], x[8, -1], x[9, 0] = 0, np.nan, np.inf, -np.inf
    return x


def row_errors(got, want):
    got, want = got.astype(float), want.astype(float)
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


@pytest.mark.parametrize("target", EVERY_DOT)
def test_rounded_rows_have_the_bits_of_the_oracle(target):
    def build(b, x, y):
        ways = [(INT16, 1), (INT16, 64), (UINT8, 256), (INT8, 128)]
        rows = [b.emit(QuantizeRows(*way), x) for way in ways] + [b.emit(QuantizeRows(INT16), y)]
        integers = [b.slice(q, 1, 0, q.shape[1] - 64 // q.dtype.itemsize) for q in rows]
        return [*integers, *(b.emit(RowScales(), q) for q in rows), b.emit(Rotate(256), x)]

    native = Native(build, ("n", 512), ("n", 4096), target=target)
    with np.errstate(all="ignore"):
        native.check([awkward_rows(512), awkward_rows(4096)], 0)
        native.check([awkward_rows(n) * np.float32(1e-19) for n in (512, 4096)], 0)
    native.check(n=0)


def test_no_sum_of_int16_rows_can_wrap():
    rows = [awkward_rows(4096)[:6], np.sign(RNG.standard_normal((3, 4096), np.float32))]
    rows.append(np.where(np.arange(4096) < [[1], [2], [3]], 1, 1 / 512).astype(np.float32))
    q = QuantizeRows(INT16).evaluate(np.concatenate(rows))[:, :4096].astype(np.int64)
    assert (abs(q) @ abs(q).T).max() < 2**31


def test_codes_are_read_back_by_the_formats_own_decoder():
    def build(b, x):
        stored = encode_nibbles(b, NIBBLES, x)
        return stored, decode_nibbles(b, NIBBLES, stored)

    x = (RNG.standard_normal((40, 128)) * 38).clip(-127, 127).astype(np.int8)
    x[0], x[1], x[2], x[3, ::2] = 0, 127, -127, -127
    stored, decoded = Native(build, (np.int8, 40, 128)).run([x])
    np.testing.assert_array_equal(NIBBLES.unpack(stored), decoded)
    np.testing.assert_array_equal(decoded[:3], x[:3])
    assert abs(decoded).max() <= 127
    assert row_errors(decoded[4:].ravel(), x[4:].ravel()) < 0.076


@pytest.mark.parametrize("target", EVERY_DOT)
@pytest.mark.parametrize("precision", BOUNDS)
def test_awkward_rows_and_columns_of_a_long_sum(precision, target):
    w = RNG.standard_normal((16_384, 70), np.float32)
    w[:, 0], w[:, 1], w[7], w[::501, 2] = 1, 0, 0, 200

    def build(b, x):
        y = b.matmul(x, b.constant(w))
        return y, b.matmul(y, weights(b, 70, 3))  # so that the first is not the last layer

    native = Native(build, ("n", len(w)), target=target, precision=precision)
    assert launched(native.program, MatmulKernel)[0].format.name != "float32"
    x = awkward_rows(len(w))
    y = native.run([x])[0]
    # A row's error follows the norms of the row and of the column.
    sizes = np.outer(*(np.linalg.norm(z.astype(float), axis=1) for z in (x[:6], w.T))) / 128
    misses = (y[:6] - x[:6].astype(float) @ w)[:, 2:] / sizes[:, 2:]
    assert (np.sqrt(np.mean(misses**2, 1)) < BOUNDS[precision]).all()
    assert y[3, 0] == pytest.approx(len(w), rel=BOUNDS[precision])  # the largest sum there can be
    assert not y[6].any() and not y[:7, 1].any()
    assert not np.isfinite(y[7:]).any()

    alone = Native(build, ("n", len(w)), target=target, precision=precision, threads=1)
    for count in (0, 1, 2, 3, 4, 13, 110):
        rows = np.arange(count) * 3 % 10
        for each in (native, alone):
            np.testing.assert_array_equal(each.run([x[rows]])[0], y[rows])


@pytest.mark.parametrize("precision", BOUNDS)
def test_a_weight_that_is_not_finite_spoils_only_its_column(precision):
    w = RNG.standard_normal((100, 64), np.float32)
    w[3, 0], w[9, 1] = np.nan, np.inf
    native = Native(lambda b, x: b.matmul(x, b.constant(w)), ("n", 100), precision=precision)
    (x,) = native.inputs(n=5)
    (y,) = native.run([x])
    assert not np.isfinite(y[:, :2]).any()
    assert row_errors(y[:, 2:], x @ w[:, 2:]).max() < BOUNDS[precision]


def attention(b, q, k, v, bias):
    scores = b.add(b.mul(b.matmul(q, b.moveaxis(k, 1, 2)), 0.25), bias)
    return b.matmul(b.softmax(scores, [2]), v)


@pytest.mark.parametrize("target", EVERY_DOT)
def test_long_heads(target):
    specs = ("h", "m", 48), ("h", "n", 48), ("h", "n", 40), ("m", "n")
    native = Native(attention, *specs, target=target, precision="half")
    if not launched(native.program, AttentionKernel)[0].may_round:
        pytest.skip("it has no int16 dot")
    for m, n, rounds in [(96, 128, True), (101, 2081, True), (95, 200, False), (200, 127, False)]:
        q, k, v, bias = native.inputs(h=2, m=m, n=n)
        bias[:, -3:], bias[np.arange(n) > np.arange(m)[:, None] * 40] = -np.inf, -np.inf
        q[0, 7], v[1] = 0, 1  # flat weights of like values make the largest sums
        (y,), (want,) = native.run([q, k, v, bias]), interpret(native.module, [q, k, v, bias])
        assert (row_errors(y, want).max() > 1e-5) == rounds
        assert row_errors(y, want).max() < BOUNDS["half"]

        k[:, -1], v[:, -2] = 1e9, -1e9  # they are masked
        np.testing.assert_array_equal(native.run([q, k, v, bias])[0], y)
        q[0, 3, 0], k[1, 0, 0], v[0, 1, 1] = np.nan, np.inf, np.nan
        with np.errstate(all="ignore"):
            (y,), (want,) = native.run([q, k, v, bias]), interpret(native.module, [q, k, v, bias])
        assert np.isnan(y[np.isnan(want)]).all()
