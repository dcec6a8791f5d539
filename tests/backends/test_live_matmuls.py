"""Matmuls and convolutions that read live weights in place, right up to a protected page."""

import ml_dtypes
import numpy as np
import pytest
from native import RUNNABLE, Native, weights

from anyshape.dims import ceildiv, le
from anyshape.frontends.layers.convolution import apply_filters
from anyshape.frontends.layers.windows import Sliding, patches
from anyshape.host.program import Launch
from anyshape.loops import AttentionKernel, MatmulKernel
from anyshape.loops.kernels import Lines
from anyshape.primitives import build_loop

ROWS, COLUMNS = Lines(are_columns=False), Lines(are_columns=True)


def live(b, *shape, dtype=np.float32):
    return weights(b, *shape, live=True, dtype=dtype)


def linear(b, x, outputs):
    return b.matmul(x, b.moveaxis(live(b, outputs, x.shape[-1]), 0, 1))


def lines_of(native):
    return [k.lines for k, _ in native.program.kernels if isinstance(k, MatmulKernel)]


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
def test_any_part_of_a_matrix_in_either_layout(target, dtype):
    wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)

    def build(b, x, like):  # the parts end where their matrices do
        (inner,), (columns,) = x.shape[1:], like.shape
        b.facts.require(le(inner, 1700), "a part lies within its matrix")
        by_rows, by_columns = live(b, 1700, 131, dtype=dtype), live(b, 131, 1700, dtype=dtype)
        parts = (
            b.slice(b.slice(w, 0, 1700 - inner, inner), 1, 131 - columns, columns)
            for w in (by_rows, b.moveaxis(by_columns, 0, 1))
        )
        return [b.matmul(x, b.cast(part, wide)) for part in parts]

    native = Native(build, (wide, "m", "k"), ("n",), target=target)
    assert lines_of(native) == [ROWS, COLUMNS] and native.program.launches == 2
    for m in (0, 1, 2, 3, 4, 5, 6, 7, 13, 64, 65, 100):
        for k, n in (0, 5), (1, 1), (15, 131), (16, 64), (33, 17), (400, 65), (1700, 3):
            native.check(m=m, k=k, n=n, tolerance=1e-4)


@pytest.mark.parametrize("columns", [3, 32, 48, 128])
def test_each_tile_gives_the_same_sums_on_any_number_of_threads(columns):
    both = [Native(lambda b, x: linear(b, x, columns), ("m", 900), threads=n) for n in (1, 3)]
    for rows in (1, 12, 25, 64, 65, 130):
        both[0].check(arrays := both[0].inputs(m=rows), tolerance=1e-3)
        np.testing.assert_array_equal(*(native.run(arrays)[0] for native in both))


def test_a_weight_beside_the_part_in_use_spoils_nothing():
    def build(b, x):
        matrix = np.full((40, 40), np.nan, np.float32)
        matrix[1:20, 1:20] = 1
        part = b.slice(b.slice(b.live(matrix), 0, 1, 19), 1, 1, 19)
        return b.matmul(x, part), b.matmul(x, b.moveaxis(part, 0, 1))

    native = Native(build, ("m", 19))
    for rows in (1, 60):
        native.check(m=rows)


VIEWS = {
    "a stack": (lambda b, w: w, ROWS),
    "heads side by side": (lambda b, w: b.moveaxis(b.reshape(w, (24, 2, 20)), 1, 0), ROWS),
    "a transposed stack": (lambda b, w: b.moveaxis(b.reshape(w, (2, 20, 24)), 1, 2), COLUMNS),
    "reversed rows": (lambda b, w: b.flip(w, 1), ROWS),
    "one row for all": (lambda b, w: b.broadcast_to(b.slice(w, 1, 3, 1), w.shape), ROWS),
    "reversed columns": (lambda b, w: b.flip(w, 2), None),
    "cut across its lines": (lambda b, w: b.reshape(b.moveaxis(w, 1, 2), w.shape), ROWS),
    "computed": (lambda b, w: b.moveaxis(b.reshape(b.mul(w, w), (2, 20, 24)), 1, 2), COLUMNS),
    "rounded": (lambda b, w: b.cast(b.cast(w, np.dtype(np.float16)), w.dtype), ROWS),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_are_read_in_place_or_else_packed(name):
    view, lines = VIEWS[name]
    native = Native(lambda b, x: b.matmul(x, view(b, live(b, 2, 24, 20))), (2, "m", 24))
    assert lines_of(native) == [lines] and not native.program.init
    for rows in (1, 30):
        native.check(m=rows)


def test_a_loop_reads_the_member_of_a_stack_in_place():
    def build(b, x):
        stack = b.moveaxis(live(b, 3, 20, 20), 1, 2)

        def body(r, turn, states):
            matrix = r.squeeze(r.slice(stack, 0, turn, 1), [0])
            return r.constant(True), [r.matmul(states[0], matrix)], []

        return build_loop(b, 3, [x], body)

    native = Native(build, ("m", 20))
    assert lines_of(native) == [COLUMNS] and not native.program.layout.arenas
    native.check(m=5, tolerance=1e-3)


def test_an_input_is_read_in_place_along_a_computed_length():
    def build(b, x, y):
        halves = (b.slice(z, 1, 0, ceildiv(z.shape[1], 2)) for z in (x, y))
        return b.matmul(next(halves), b.moveaxis(next(halves), 0, 1))

    native = Native(build, ("m", "k"), ("n", "k"))
    assert lines_of(native) == [COLUMNS] * 2 and native.program.launches == 2  # parts, and the rest
    for rows in (3, 30):
        native.check(m=rows, k=37, n=70)
        native.check(m=rows, k=9001, n=70, tolerance=1e-3)


def test_a_norm_between_linear_layers_is_no_attention():
    def build(b, x):
        hidden = linear(b, x, 32)
        return linear(b, b.sub(hidden, b.mean(hidden, [1])), 32)

    native = Native(build, ("m", 32))
    assert not any(isinstance(kernel, AttentionKernel) for kernel, _ in native.program.kernels)
    native.check(m=9)


def convolution(outputs, size, stride=1, groups=1):
    def build(b, x):
        windows = [Sliding(n, size, stride, 1, size // 2, size // 2) for n in x.shape[1:3]]
        filters = live(b, outputs, x.shape[-1] // groups, size, size)
        return apply_filters(b, patches(b, x, windows), filters, groups)

    return build


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("channels, size, groups", [(3, 7, 1), (20, 2, 2), (208, 3, 1)])
def test_filters_are_reordered_as_a_task_packs_them(target, channels, size, groups):
    native = Native(convolution(38, size, 2, groups), (1, "h", "w", channels), target=target)
    assert [lines.taps for lines in lines_of(native)] == [size * size]
    for h, w in (1, 1), (3, 4), (9, 9), (19, 22):
        native.check(h=h, w=w, tolerance=1e-4)


def test_depthwise_filters_are_transposed_once_in_each_call():
    native = Native(convolution(40, 3, groups=40), (1, "h", "w", 40))
    first, _ = (step for step in native.program.main if isinstance(step, Launch))
    assert [result.reason for result in first.results] == ["each row would gather it again"]
    native.check(h=5, w=6)


@pytest.mark.parametrize("channels, outputs", [(33, 35), (144, 130)])
def test_winograd_transforms_live_filters_in_each_call(channels, outputs):
    native = Native(convolution(outputs, 3), (1, "h", "w", channels))
    assert COLUMNS in lines_of(native) and not native.program.layout.persistent
    for h, w in (2, 3), (17, 18):
        native.check(h=h, w=w, tolerance=5e-4)
        native.parameters[0] *= -1


@pytest.mark.parametrize("target", RUNNABLE)
def test_loads_of_a_small_stride_end_with_their_last_element(target):
    def build(b, x):
        length = x.shape[0]
        counts = {step: ceildiv(length, step) for step in (2, 3, 9, 10)}
        return [b.slice(x, 0, length - 1 - (n - 1) * step, n, step) for step, n in counts.items()]

    native = Native(build, ("n",), target=target)
    for length in (1, 31, 32, 46, 136, 300):
        native.check(n=length)
