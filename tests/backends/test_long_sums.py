"""Sums of many like numbers, whose rounding errors all point one way, must not drift."""

import numpy as np
import pytest
from native import RUNNABLE, Native

LONG = 300_007


def tenths(*shape, dtype=np.float32):
    return np.full(shape, 0.1, dtype)


def sums(b, x):
    return [b.reduce("sum", x, [0]), b.reduce("sum", x, [1]), b.mean(x, [0, 1])]


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("columns", ["m", 2])
def test_sums_along_any_axis(target, columns):
    native = Native(sums, ("n", columns), target=target)
    shapes = [(LONG, 2), (128, 2), (129, 2)] + [(2, 8 * LONG), (9000, 70)] * (columns == "m")
    for shape in shapes:
        native.check([tenths(*shape)], tolerance=3e-6)


def test_variances_and_dot_products():
    def build(b, x):
        centred = b.sub(x, b.mean(x, [0]))
        return b.mean(b.mul(centred, centred), [0]), b.matmul(x, x)

    x = np.tile(np.float32([0.1, 2.3]), 4 * LONG)
    variance, dot = Native(build, ("n",)).run([x])
    np.testing.assert_allclose([variance[0], dot], [1.21, 4 * LONG * 5.3], 3e-6)


def test_float64_is_compensated_too():
    x = tenths(LONG, 2, dtype=np.float64)
    (total,) = Native(lambda b, x: b.reduce("sum", x, [0]), (np.float64, "n", 2)).run([x])
    np.testing.assert_allclose(total, LONG / 10, 1e-14)


@pytest.mark.parametrize("special", [[np.inf], [-np.inf], [np.nan], [np.inf, -np.inf], [3e38] * 2])
def test_compensation_keeps_infinities_and_nan(special):
    x = tenths(20_000, 2)
    x[: len(special), 0] = special
    native = Native(sums, ("n", "m"))
    if special[0] == 3e38:
        assert native.run([x])[0][0, 0] == np.inf
        return
    with np.errstate(invalid="ignore"):
        native.check([x])
        native.check([x.T.copy()])


def test_results_do_not_depend_on_the_threads():
    x = np.random.default_rng(0).random((20_000, 70), np.float32)
    one, five = (Native(sums, ("n", "m"), threads=n).run([x]) for n in (1, 5))
    assert all(map(np.array_equal, one, five))


@pytest.mark.parametrize("axis", [0, 1])
def test_running_totals(axis):
    def build(b, x):
        return b.cumulative("sum", x, axis), b.cumulative("prod", b.add(b.div(x, 1e5), 1), axis)

    x = np.moveaxis(tenths(LONG, 2), 0, axis).copy()
    Native(build, ("n", "m")).check([x], tolerance=1e-6)


@pytest.mark.parametrize(("dtype", "precise"), [(np.float32, True), (np.float16, False)])
def test_scattered_sums(dtype, precise):
    def build(b, x, places):
        return b.scatter(b.full([2], 0, x.dtype), [places], x, "add", precise)

    count = LONG if precise else 5000
    arrays = [tenths(count, dtype=dtype), np.zeros(count, np.int64)]
    (totals,) = Native(build, (dtype, "n"), (np.int64, "n")).run(arrays)
    np.testing.assert_allclose(totals, [count / 10, 0], 2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("rows", [1, 20])
def test_attention_over_many_keys(rows):
    def build(b, q, k, v):
        return b.matmul(b.softmax(b.matmul(q, b.moveaxis(k, 0, 1)), [1]), v)

    values = tenths(LONG, 5) + np.float32(np.arange(LONG) % 3 == 0)[:, None]
    (y,) = Native(build, ("n", 5), ("m", 5), ("m", 5)).run([tenths(rows, 5) * 0, values, values])
    np.testing.assert_allclose(y, 0.1 + 1 / 3, 1e-4)
