"""Fourier transforms."""

import numpy as np

from fuzz.families.views import replaced
from fuzz.sketch import require
from fuzz.steps import step
from fuzz.tensors import FLOAT64, count, fixed

_LENGTHS = (1, 2, 6, 11, 35, 64, 66, 96, 125, 128, 210, 441, 512, 521, 1024, 1100)


def any_length(g):
    """A length for each algorithm, fixed or not."""
    if g.chance(0.5):
        return fixed(g.pick(*_LENGTHS))
    return tuple(g.pick(*_LENGTHS) for _ in fixed(0))


def in_float64(g, x, transform):
    """onnxruntime's float32 transforms of most lengths are less accurate than the tolerance."""
    return g.cast(transform(g.cast(x, FLOAT64)), x.dtype)


@step(1.5)
def dft(g, x):
    require(x.is_float and g.opset >= 17 and 2 <= x.rank <= 3 and count(x.shape).all())
    axis = g.random.randrange(1, x.rank)
    if g.chance(0.6):
        x = g.input(replaced(x.shape, axis, any_length(g)), x.dtype)
    z, inverse, onesided = g.op("Unsqueeze", x, axes=[x.rank]), g.pick(0, 0, 1), 0
    if g.chance(0.5):
        z = g.op("Concat", z, g.operand(z.shape, z.dtype), axis=x.rank)
    elif not inverse:
        onesided = g.pick(0, 1)
    length = g.fed(map(np.int64, any_length(g))) if g.chance(0.3) else None
    options = {"axis": axis, "inverse": inverse, "onesided": onesided}
    return in_float64(g, z, lambda z: g.op("DFT", z, length, **options))


@step()
def stft(g, x):
    require(x.is_float and g.opset >= 17)
    size, hop = g.pick(*_LENGTHS[:13]), g.pick(1, 7, 64, 160)
    lengths = tuple(size + n for n in g.free_dim((fixed(size),)))
    signal = g.input((g.pick(fixed(1), (2, 1, 3, 1, 2)), lengths, fixed(1)), x.dtype)
    window = g.weights((fixed(size),), FLOAT64)
    return in_float64(
        g, signal, lambda z: g.op("STFT", z, g.constant(hop), window, onesided=g.pick(0, 1))
    )
