"""Selections, transforms, draws and windows, in the forms that a device runs."""

import numpy as np
from devices.checks import OnGpu

from anyshape import dims
from anyshape.frontends.layers import distributions
from anyshape.frontends.layers.convolution import add_columns
from anyshape.frontends.layers.fourier import transform
from anyshape.frontends.layers.indexing import true_positions
from anyshape.frontends.layers.pooling import pool_maxima
from anyshape.frontends.layers.windows import Sliding
from anyshape.primitives.selection import Suppress


def test_selection(gpu):
    def build(b, scores, edges):
        passes = b.apply("lt", 0, scores)
        keys = b.where(passes, b.sort_keys(scores, True), 2**31 - 1)
        box = edges, b.mul(edges, edges), b.add(edges, 1), b.add(b.mul(edges, edges), 2)
        count, allowed = dims.minimum(scores.shape[2], 6), b.scalar(0.3, scores.dtype)
        picks = b.emit(Suppress(count), keys, *box, allowed)
        return picks, true_positions(b, passes), b.argsort(b.pad(scores, 2, 1, 0), 2, 1)

    graph = OnGpu(build, (2, 3, "m"), (2, "m"))
    for boxes in (0, 1, 20):
        graph.check(m=boxes)


def test_fourier_transforms(gpu):
    def build(b, x):
        return transform(b, x, x.shape[1], False, True), transform(b, x, 12, True, False)

    OnGpu(build, (np.float32, 2, "m", 2)).check(m=19)


def test_a_long_concatenation(gpu):
    def build(b, x, y):
        return b.concat([b.add(piece, n) for n, piece in enumerate([x, y] * 5)], 1)

    OnGpu(build, ("n", "m"), ("n", 3)).check(n=2, m=5)


def test_random_numbers(gpu):
    def build(b, key, x):
        normal = distributions.normal(b, key, x.shape, x.dtype).value
        return normal, distributions.categorical(b, key, x, 3)

    OnGpu(build, (np.int64,), ("n", "m")).check(n=3, m=20)


def test_folds_and_wide_pools(gpu):
    def build(b, x, columns):
        (length,) = x.shape[2:]
        blocks = Sliding(2 * columns.shape[2], 3, stride=2, before=1)
        wide = Sliding(length, 77, before=38, after=38)
        return add_columns(b, columns, [blocks]), pool_maxima(b, x, [wide])

    OnGpu(build, (1, 2, "m"), (1, 6, "n")).check(m=90, n=5)
