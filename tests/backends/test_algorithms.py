"""The row templates, against their primitives' NumPy evaluations."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from native import EDGES, RUNNABLE, Native, module_of

from anyshape import dims
from anyshape.backends.selection import backend_for
from anyshape.compiler import compile_module
from anyshape.frontends.layers.fourier import transform
from anyshape.frontends.layers.indexing import nonzero_places
from anyshape.primitives.forest import Forest
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.selection import Suppress

every_target = pytest.mark.parametrize("target", RUNNABLE)
rng = np.random.default_rng(0)


def rows_to_sort(dtype, length):
    if np.dtype(dtype).kind == "f":
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0]
        spread = rng.standard_normal(length) * 100
    else:
        special = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
        spread = rng.integers(*special[:2], length, dtype, endpoint=True)
    rows = [spread, np.sort(spread), np.sort(spread)[::-1], rng.choice(special, length)]
    rows += [rng.integers(0, 3, length) * 64, np.zeros(length), np.full(length, special[0])]
    return np.array([row.astype(dtype) for row in rows])


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        *itertools.product([np.float32, np.int64], RUNNABLE),
        *itertools.product([np.float16, np.float64, np.int8, np.uint32, np.uint64], ["cpu"]),
    ],
)
def test_sorts_are_stable_however_few_are_kept(dtype, target):
    def build(b, x, kept):
        return [b.argsort(x, 1, kept.count, descending) for descending in (False, True)]

    native = Native(build, (dtype, "n", "m"), ("k",), target=target)
    for length in (0, 1, 15, 17, 64, 65, 129, 256, 257, 3000):
        x = rows_to_sort(dtype, length)
        for kept in {min(k, length) for k in (0, 1, 2, 24, 150, length)}:
            for is_descending, order in enumerate(native.run([x, np.zeros(kept, np.float32)])):
                ranks = np.array([np.unique(row, return_inverse=True)[1] for row in x])
                wanted = np.argsort(-ranks if is_descending else ranks, kind="stable")
                np.testing.assert_array_equal(order, wanted[:, :kept])


@every_target
def test_true_positions(target):
    native = Native(nonzero_places, (np.bool_, "n", "m"), target=target)
    for length, share in itertools.product([*EDGES, 5000], (0, 0.02, 0.5, 1)):
        mask = rng.random((3, length)) < share
        np.testing.assert_array_equal(native.run([mask])[0], np.nonzero(mask))


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int32, np.int64, np.uint64])
def test_vector_quotients_are_exact(dtype):
    def build(b, x, y):
        return [b.apply(name, x, y) for name in ("div", "mod")]

    native, limits = Native(build, (dtype, "n"), (dtype, "n")), np.iinfo(dtype)
    for bits in (7, 24, 31, 32, 54, 64):
        high = min(2**bits - 1, limits.max)
        for low in (0, max(-high, limits.min)):
            y = rng.integers(low, high, 512, dtype) >> rng.integers(0, bits, 512).astype(dtype) | 1
            x = rng.integers(low, high, 512, dtype, endpoint=True)
            with np.errstate(over="ignore"):
                native.check([np.concatenate([x, x // y * y]), np.tile(y, 2)])


@every_target
def test_suppression(target):
    def build(b, scores, corners, most):
        keys = b.where(b.apply("lt", -0.5, scores), b.sort_keys(scores, True), 2**31 - 1)
        low, high = (
            [b.squeeze(b.slice(corners, 2, n, 1), [2]) for n in ns] for ns in [(0, 1), (2, 3)]
        )
        high = [b.add(start, b.apply("abs", size)) for start, size in zip(low, high, strict=True)]
        count = dims.minimum(most.count, scores.shape[2])
        return b.emit(Suppress(count), keys, *low, *high, b.scalar(0.3, scores.dtype))

    native = Native(build, ("n", "c", "m"), ("n", "m", 4), ("k",), target=target)
    for boxes, most in itertools.product((0, 1, 17, 600), (0, 1, 20, 1000)):
        native.check(n=2, c=3, m=boxes, k=most)


@pytest.mark.parametrize(
    ("columns", "target"),
    [*itertools.product([1, 3, 16, 1030], ["cpu"]), *itertools.product("m", RUNNABLE)],
)
def test_scans(columns, target):
    def build(b, x):
        return (
            b.cumulative("sum", x, 1),
            b.cumulative("max", b.flip(x, 1), 1),
            b.cumulative("sum", b.mul(x, x), 1),
        )

    native = Native(build, ("n", "k", columns), target=target)
    for steps, width in [(0, 3), (5, 0), (1, 1), (5000, 1), (9, 17), (500, 9), (19, 513)]:
        native.check(n=2, k=min(steps, 20) if columns == 1030 else steps, m=width)


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [(np.int8, "sum"), (np.int64, "prod"), (np.bool_, "min"), (ml_dtypes.bfloat16, "max")],
)
def test_scans_of_other_types(dtype, kind):
    native = Native(lambda b, x: [b.cumulative(kind, x, a) for a in (0, 1)], (dtype, "n", "m"))
    for rows, columns in [(300, 19), (2, 4100)]:
        native.check(n=rows, m=columns)


def check_transform(native, length, parts, tolerance, period=None):
    x = rng.standard_normal((3, length, parts)).astype(native.module.input_types[0].dtype)
    z = x[..., 0].astype(float) + (1j * x[..., 1].astype(float) if parts == 2 else 0)
    for y, wanted in zip(
        native.run([x]), [np.fft.fft(z, period), np.fft.ifft(z, period)], strict=True
    ):
        error = y[..., 0] + 1j * y[..., 1] - wanted
        assert np.linalg.norm(error) <= tolerance * np.linalg.norm(wanted), length


@pytest.mark.parametrize(
    ("dtype", "target"),
    [*itertools.product([np.float32], RUNNABLE[:2]), (np.float64, RUNNABLE[-1])],
)
def test_fourier_transforms_of_any_length(dtype, target):
    def build(b, x):
        return [transform(b, x, x.shape[1], inverse, False) for inverse in (False, True)]

    native = Native(build, (dtype, "n", "m", 2), target=target)
    for length in [*range(1, 130), 400, 441, 1000, 2048, 4096, 4099, 11025, 16384]:
        check_transform(native, length, 2, 5 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("length", "period"), [(64, 64), (300, 400), (600, 509), (521, 521)])
def test_fourier_transforms_of_fixed_lengths(length, period):
    def build(b, x):
        return [transform(b, x, period, inverse, False) for inverse in (False, True)]

    check_transform(Native(build, ("n", length, 1)), length, 1, 1e-6, period)


@pytest.mark.parametrize(("target", "wide"), [("cuda:sm_90", "float64"), ("ascend910b", "float32")])
def test_a_device_adds_up_votes_in_its_widest_type(target, wide):
    """In float32, fifteen votes of a thirtieth need not add up to a half."""
    leaves = np.int32([[tree % 2, -1, 0, tree] for tree in range(30)])
    tables = leaves, np.float32([[0], [1 / 30]]), np.zeros(2, np.int32)

    def build(b, keys):
        return b.emit(Forest("sum", 30, 1, 1), keys, *(b.constant(x, is_data=True) for x in tables))

    module = module_of(build, (np.int32, "rows", 1))
    graph = compile_module(module, backend_for(target), until="widen-accumulators").graph
    assert [x.results[0].dtype for x in graph.nodes if isinstance(x.op, Reduce)] == [wide]
    assert graph.outputs[0].dtype == np.float32
