import math

import numpy as np
import onnx.parser
import pytest
from native import RUNNABLE, Native

import anyshape
from anyshape.frontends.layers import distributions
from anyshape.primitives.random_bits import RandomBits

DRAWS = 200_000
KEY = np.array(7)


def compiled(text, **options):
    header = '<ir_version: 9, opset_import: ["" : 20]> g '
    return anyshape.compile(onnx.parser.parse_model(header + text), **options)


@pytest.mark.parametrize("target", RUNNABLE)
def test_the_bits_are_those_of_threefry(target):
    native = Native(
        lambda b, *x: b.emit(RandomBits(), *x), (np.int64,), (np.int64, "n"), target=target
    )
    for key, counter, bits in [
        (0, 0, 0x99BA4EFE_6B200159),
        (-1, -1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88 - 2**64, 0x483DF7A0_C4923A9C),
    ]:
        arrays = [np.array(key), np.full(19, counter)]
        assert (native.run(arrays)[0] == bits).all()
        native.check(arrays)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_draws_follow_their_distributions(dtype):
    def build(b, key):
        kinds = distributions.uniform, distributions.normal
        return [kind(b, key, (DRAWS,), np.dtype(dtype)).value for kind in kinds]

    uniform, normal = Native(build, (np.int64,)).run([KEY])
    for shares in (uniform, np.vectorize(math.erfc)(-normal / math.sqrt(2)) / 2):
        assert shares.min() >= 0 and shares.max() < 1
        distance = np.abs(np.sort(shares) - (np.arange(DRAWS) + 0.5) / DRAWS).max()
        assert distance < 1.63 / DRAWS**0.5  # Kolmogorov and Smirnov's test, at 1%
        assert abs(np.corrcoef(shares[1:], shares[:-1])[0, 1]) < 3 / DRAWS**0.5


def test_classes_are_drawn_by_their_weights():
    chances = np.array([[0, 0.5, 0, 0.125, 0.375, 0], [0, 0, 0, 0, 0, 1], [1, 0, 0, 0, 0, 0]])
    with np.errstate(divide="ignore"):
        logits = np.float32([*np.log(chances) + 200, [np.nan] * 6])
    native = Native(lambda b, *x: distributions.categorical(b, *x, DRAWS), (np.int64,), ("n", "m"))
    (drawn,) = native.run([KEY, logits])
    shares = np.array([np.bincount(row, minlength=6) for row in drawn]) / DRAWS
    np.testing.assert_allclose(shares[:3], chances, rtol=0.02)
    assert shares.shape == (4, 6)


def test_a_seed_fixes_every_call_whatever_the_threads():
    text = "(float[n] x) => (float[n] y) { y = RandomNormalLike<seed = 5.0>(x) }"
    x, models = np.zeros(DRAWS, np.float32), [compiled(text, threads=n) for n in (1, 3)]
    one, other = ([model(x)["y"] for _ in range(2)] for model in models)
    np.testing.assert_array_equal(one, other)
    assert abs(np.corrcoef(*one)[0, 1]) < 0.01


def test_each_turn_of_a_loop_draws_anew():
    model = compiled("""(int64 n) => (float[n, 4] y) {
        y = Loop(n, "") <body = turn (int64 i, bool go) => (bool on, float[4] drawn) {
            on = Identity(go)
            drawn = RandomUniform<shape = [4], seed = 1.0>()
        }>
    }""")
    assert len(np.unique(model(np.array(5))["y"])) == 20


def test_dropout_in_training_mode_is_native_without_a_seed():
    model = compiled("""(float[n] x) => (float[n] y) <float ratio = {0.25}, bool trains = {1}>
        { y = Dropout(x, ratio, trains) }""")
    values, counts = np.unique(model(np.full(DRAWS, 3, np.float32))["y"], return_counts=True)
    np.testing.assert_allclose([values, counts / DRAWS], [[0, 4], [0.25, 0.75]], rtol=0.03)
    assert not model.stats.fallbacks
