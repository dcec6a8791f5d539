"""The matmul passes: each must fire, stay right, and leave its near misses alone."""

import ml_dtypes
import numpy as np
import pytest
from native import EDGES, RUNNABLE, Native, program_of, weights

from anyshape.graph.dtypes import BOOL, INT32
from anyshape.host.program import Branch
from anyshape.loops import MatmulKernel
from anyshape.loops.footprint import traffic
from anyshape.loops.weight_formats import FORMATS
from anyshape.primitives import build_loop
from anyshape.primitives.dequantize import Dequantize

RNG = np.random.default_rng(0)


def matmuls(program):
    return [kernel for kernel, _ in program.kernels if isinstance(kernel, MatmulKernel)]


def quantized(right_dtype, inner):
    raw = RNG.integers(0, 256, (inner, 70)).astype(right_dtype)
    raw[:, :2] = np.iinfo(right_dtype).min, np.iinfo(right_dtype).max
    zeros = RNG.integers(0, 256, 70).astype(right_dtype)

    def build(b, x, zero):
        left = b.sub(b.cast(x, INT32), b.cast(zero, INT32))
        return b.matmul(left, b.sub(*(b.cast(b.constant(y), INT32) for y in (raw, zeros))))

    return build


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    ("left", "right", "inner"), [(np.uint8, np.int8, 64), (np.int8, np.uint8, 4099)]
)
def test_int8_matmuls_with_zero_points_are_exact(target, left, right, inner):
    native = Native(quantized(right, inner), (left, "m", inner), (left, "m", 1), target=target)
    assert [kernel.b.buffer.dtype for kernel in matmuls(native.program)] == [np.int8]
    for m in EDGES[:12]:
        native.check(m=m)
    native.check([np.full((3, inner), np.iinfo(left).max, left), np.zeros((3, 1), left)])


def test_quantized_weights_stay_quantized_beside_their_siblings():
    format, rng = FORMATS["q4_symmetric"], np.random.default_rng(0)

    def matmul(b, x):
        words = b.constant(rng.integers(0, 2**32, (48, 2, 4), np.uint32))
        decoded = b.emit(Dequantize(format), words, weights(b, 48, 2))
        return b.matmul(x, b.transpose(decoded, (1, 0)))

    native = Native(lambda b, x: [matmul(b, x), matmul(b, x)], ("m", 64))
    assert {kernel.format for kernel in matmuls(native.program)} == {format}
    native.check(m=3)


def test_rows_gathered_from_quantized_weights_are_not_read_from_their_panels():
    def build(b, ids):
        words = b.constant(RNG.integers(0, 2**32, (256, 2, 4), np.uint32))
        table = b.emit(Dequantize(FORMATS["q4_symmetric"]), words, weights(b, 256, 2))
        return b.matmul(b.gather(table, ids), b.transpose(table, (1, 0)))

    Native(build, (np.int64, "m")).check(m=5)


def test_a_zero_point_that_varies_along_the_sum_is_left_alone():
    native = Native(quantized(np.int8, 9), (np.uint8, "m", 9), (np.uint8, 9))
    assert [kernel.b.buffer.dtype for kernel in matmuls(native.program)] == [np.int32]
    native.check(m=5)


@pytest.mark.parametrize("target", RUNNABLE[:2])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("last", [None, 1 + 2.0**-20, 2.0**-40])
def test_weights_are_compressed_only_if_every_one_is_exact(target, dtype, last):
    table = (RNG.standard_normal((300, 260)) / 16).astype(dtype).astype(np.float32)
    table[-1, -1] = last or 0
    is_exact = np.array_equal(table.astype(dtype).astype(np.float32), table)

    def build(b, ids):  # tied embeddings: the table is held once, as panels
        shared = b.constant(table)
        return b.gather(shared, ids), b.matmul(b.gather(shared, ids), b.transpose(shared, (1, 0)))

    native = Native(build, (np.int64, "m"), target=target)
    (matmul,) = matmuls(native.program)
    assert matmul.b.buffer.dtype == (dtype if is_exact else np.float32)
    assert not native.program.layout.constants and len(native.program.layout.persistent) == 1
    ids = np.array([299, 0, -1, 64, 17, 5, 63])
    assert np.array_equal(native.run([ids])[0], table[ids])
    native.check([ids])


def test_siblings_become_one_matmul_but_one_with_an_activation():
    def build(b, x):
        q, k, v, gate = (b.matmul(x, weights(b, 24, n)) for n in (16, 20, 33, 40))
        biased = b.add(q, weights(b, 16)), k, b.add(weights(b, 33), v)
        return b.concat([*biased, b.apply("tanh", gate)], -1)

    native = Native(build, ("batch", "seq", 24))
    assert sorted(kernel.column.extent for kernel in matmuls(native.program)) == [40, 69]
    native.check(batch=2, seq=9)


def convolution(channels, outputs, stride=1):
    def build(b, x):
        for axis in (1, 2):
            x = b.pad(x, axis, 1, 1)
        windows = b.window(b.window(x, 1, 3, stride), 2, 3, stride)
        n, h, w = windows.shape[:3]
        rows = b.reshape(b.transpose(windows, (0, 1, 2, 4, 5, 3)), (n * h * w, 9 * channels))
        return b.apply("max", b.matmul(rows, weights(b, 9 * channels, outputs)), 0)

    return build, ("n", "h", "w", channels)


def test_winograd_convolution_on_either_side_of_its_tiles():
    native = Native(*convolution(40, 33))
    assert [kernel.inner for kernel in matmuls(native.program)] == [40, 9 * 40]
    for n, h, w in ((0, 3, 3), (1, 1, 1), (2, 3, 4), (1, 5, 8), (3, 9, 7), (1, 40, 33)):
        native.check(n=n, h=h, w=w, tolerance=1e-4)


@pytest.mark.parametrize(("channels", "outputs", "step"), [(144, 128, 4), (272, 250, 2)])
def test_large_filters_use_winograd_only_on_enough_tiles(channels, outputs, step):
    native = Native(*convolution(channels, outputs))
    points = {kernel.inner: [a.extent for a in kernel.batch] for kernel in matmuls(native.program)}
    assert points == {channels: [(step + 2) ** 2], 9 * channels: []}
    assert any(isinstance(step, Branch) for step in native.program.main)
    for h, w in ((step, 5 * step), (step, 5 * step + 1), (11, 13)):
        native.check(n=1, h=h, w=w, tolerance=1e-4)


@pytest.mark.parametrize(("channels", "outputs"), [(32, 32), (272, 250)])
def test_an_outlier_spoils_only_its_own_windows(channels, outputs):
    native = Native(*convolution(channels, outputs))
    (x,), apart = native.inputs(n=2, h=9, w=10), np.ones((2, 9, 10), bool)
    apart[1, 4:7, 4:7] = False
    (plain,) = native.run([x])
    for outlier in (300, -1e4, 1e9, 3e38, np.inf, np.nan):
        x[1, 5, 5, 3] = outlier
        (y,) = native.run([x])
        np.testing.assert_allclose(y[apart.ravel()], plain[apart.ravel()], 0, 2e-4)
    assert np.isnan(y[~apart.ravel()]).all()


def test_an_ordinary_image_still_takes_winograd():
    """The two ways round differently, and an outlier in another image forces the direct one."""
    native = Native(*convolution(32, 32))
    (x,) = native.inputs(n=2, h=8, w=8)
    x[1] *= 1e-6
    (fast,) = native.run([x])
    x[1, 0, 0] = 1
    (direct,) = native.run([x])
    assert 0 < np.abs(fast - direct)[:64].max() < 1e-4


@pytest.mark.parametrize(("channels", "stride"), [(40, 2), (3, 1)])
def test_other_convolutions_stay_direct(channels, stride):
    (matmul,) = matmuls(program_of(*convolution(channels, 40, stride)))
    assert matmul.inner == 9 * channels


def test_the_traffic_of_a_quantized_matmul_counts_its_stored_words():
    def build(b, x):
        words = b.constant(np.zeros((48, 2, 4), np.uint32))
        decoded = b.emit(Dequantize(FORMATS["q4_symmetric"]), words, weights(b, 48, 2))
        return b.matmul(x, b.transpose(decoded, (1, 0)))

    (matmul,) = matmuls(program_of(build, (1, 64)))
    assert traffic(matmul) == 4 * (64 + 48 * 2 * (1 + 4) + 48)


def line_convolution(taps, channels):
    def build(b, x):
        windows = b.transpose(b.window(b.pad(x, 1, 2, 1), 1, taps), (0, 1, 3, 2))
        rows = b.reshape(windows, (windows.shape[0] * windows.shape[1], taps * channels))
        return b.matmul(rows, weights(b, taps * channels, channels))

    return build, ("n", "t", channels)


@pytest.mark.parametrize(("taps", "channels"), [(3, 368), (5, 208), (7, 208)])
def test_winograd_along_a_line_on_either_side_of_its_tiles(taps, channels):
    native = Native(*line_convolution(taps, channels))
    assert [kernel.inner for kernel in matmuls(native.program)] == [channels, taps * channels]
    for n, t in ((0, 9), (1, 4), (1, 80), (2, 81), (1, 82), (3, 83), (13, 5)):
        native.check(n=n, t=t, tolerance=5e-5)


def test_a_spike_on_a_line_spoils_only_its_own_windows():
    native = Native(*line_convolution(5, 208))
    (x,), apart = native.inputs(n=1, t=90), np.r_[:38, 43:89]
    x *= np.geomspace(1, 1e-6, 90, dtype=np.float32)[:, None]  # fading is no spike
    (fast,) = native.run([x])
    for spike in (1, 1e9, np.inf, np.nan):
        x[0, 40, 3] = spike
        (direct,) = native.run([x])
        errors = np.abs(direct - fast)[apart].max(1) / np.abs(direct)[apart].max(1)
        assert 0 < errors.max() < 2e-5


@pytest.mark.parametrize("last", [1, np.inf])
def test_one_hot_rows_are_gathered_unless_a_weight_is_infinite(last):
    table = RNG.standard_normal((300, 20)).astype(np.float32)
    table[-1, -1] = last

    def build(b, ids):
        rows = b.cast(b.apply("eq", b.unsqueeze(ids, [1]), b.iota(300, 1, 2)), table.dtype)
        return b.matmul(rows, b.constant(table))

    native = Native(build, (np.int64, "m"))
    assert len(matmuls(native.program)) == (last != 1)
    with np.errstate(invalid="ignore"):
        native.check([np.array([0, 299, -1, 300, 7, 2**40])])


def test_a_long_sum_is_split_by_its_sizes_and_not_by_the_threads():
    def build(b, x):
        return b.matmul(b.transpose(x, (1, 0)), x)

    one, two = (Native(build, ("k", 9), threads=threads) for threads in (1, 2))
    assert [len(kernel.batch) for kernel in matmuls(two.program)] == [1, 0]
    for k in (0, 5, 4095, 4096, 9001):
        arrays = two.inputs(k=k)
        two.check(arrays, tolerance=1e-4)
        assert np.array_equal(one.run(arrays), two.run(arrays))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_matmul_in_a_loop_takes_every_panel_in_both_orders(threads):
    def build(b, h):
        matrix = weights(b, 440, 440)

        def body(r, turn, states):
            return r.scalar(True, BOOL), [r.apply("tanh", r.matmul(states[0], matrix))], []

        return build_loop(b, 4, [h], body)

    native = Native(build, ("m", 440), threads=threads)
    assert all(kernel.turn != 0 for kernel in matmuls(native.program))
    for m in (1, 2, 3):
        native.check(m=m)
