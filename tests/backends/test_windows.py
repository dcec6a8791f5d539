"""Windows and transpositions at every edge, with memory that ends at protected pages."""

import numpy as np
import pytest
from native import RUNNABLE, Native, weights

from anyshape.frontends.layers.convolution import apply_filters
from anyshape.frontends.layers.windows import Sliding, channels_first, channels_last, patches
from anyshape.loops import LoopKernel, MatmulKernel
from anyshape.loops.vectorization import vectorization_of

SIDES = (1, 3, 4, 5, 15, 16, 17, 66)


def ways(native):
    nests = [n for k, _ in native.program.kernels if isinstance(k, LoopKernel) for n in k.nests]
    return {way for n in nests for way, axis in vectorization_of(n)._asdict().items() if axis}


def convolved(b, x, outputs, groups=1, stride=1):
    windows = [Sliding(side, 3, stride, before=1, after=1) for side in x.shape[1:3]]
    filters = weights(b, outputs, x.shape[3] // groups, 3, 3)
    return apply_filters(b, patches(b, x, windows), filters, groups)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    ("shape", "dtype", "way"),
    [
        (("m", "n"), np.float32, "across"),
        (("m", "n"), np.uint8, "across"),
        ((3, "n"), np.float32, "interleaved"),
    ],
)
def test_a_transposition_gathers_nothing(target, shape, dtype, way):
    native = Native(lambda b, x: b.transpose(x, (1, 0)), (dtype, *shape), target=target)
    assert way in ways(native)
    for m, n in zip(SIDES * 2, SIDES + SIDES[::-1], strict=True):
        native.check(m=m, n=n)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("is_last", "stride"), [(True, 1), (False, 2)])
def test_depthwise_windows_are_jammed_in_either_layout(target, is_last, stride):
    def build(b, x):
        y = convolved(b, x if is_last else channels_last(b, x), 24, 24, stride)
        return y if is_last else channels_first(b, y)

    native = Native(build, (2, "h", "w", 24) if is_last else (2, 24, "h", "w"), target=target)
    assert "jammed" in ways(native) and native.program.launches == 1
    for h, w in zip(SIDES, SIDES[::-1], strict=True):
        native.check(h=h, w=w)


def test_a_convolution_reads_joined_and_padded_pixels_where_they_are():
    native = Native(lambda b, *x: convolved(b, b.concat(x, 3), 20), *[(2, "h", "w", 16)] * 2)
    (product,) = (k for k, _ in native.program.kernels if isinstance(k, MatmulKernel))
    assert product.runs.length == 16 and native.program.launches == 1
    for h, w in zip(SIDES, SIDES[::-1], strict=True):
        native.check(h=h, w=w)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: b.sub(x, b.reduce("max", x, [1])),
        lambda b, x: b.cumulative("sum", x, 1),
        lambda b, x: b.matmul(x, weights(b, 3, 4)),
    ],
)
def test_a_vector_takes_many_short_rows(target, build):
    native = Native(build, ("n", 3), target=target)
    assert "interleaved" in ways(native) and native.program.launches == 1
    for n in (0, *SIDES):
        native.check(n=n)


@pytest.mark.parametrize("target", RUNNABLE)
def test_a_short_row_may_still_span_two_panels(target):
    def build(b, x):
        w, bias = (b.cast(weights(b, rows, 5), x.dtype) for rows in (6, 1))
        return b.add(b.matmul(x, w), bias)

    Native(build, (np.float64, "n", 6), target=target).check(n=17)
