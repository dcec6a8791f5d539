"""Norms, Einsum, recurrent layers and Fourier transforms."""

import numpy as np
import onnx
import pytest
from frontends.layers.single_node import between, calls, check, compare, fed, model_of, random

import anyshape

IMAGES = calls("n h w", (1, 1, 2), (2, 5, 3), (3, 4, 37))
SEQUENCES = calls("t n", (1, 1), (7, 3), (4, 18))
IMAGE = fed("n", 6, "h", "w")


@pytest.mark.parametrize("options", [{}, {"training_mode": 1, "outputs": 3}])
def test_batch_normalization(options):
    operands = [IMAGE, random(6), random(6), random(6), abs(random(6))]
    check("BatchNormalization", operands, IMAGES, **options)


def test_batch_normalization_of_a_vector():
    operands = [fed("n"), random(1), random(1), random(1), abs(random(1))]
    check("BatchNormalization", operands, IMAGES)


def test_a_mean_of_integers_whose_sum_overflows():
    check("ReduceMean", [fed("n", "w", dtype=np.int32, make=between(2**30, 2**31 - 1))], IMAGES)


def test_instance_normalization():
    check("InstanceNormalization", [IMAGE, random(6), random(6)], IMAGES, epsilon=0.01)


def test_group_normalization():
    check("GroupNormalization", [IMAGE, random(6), random(6)], IMAGES, num_groups=2)


def test_lrn():
    check("LRN", [IMAGE], IMAGES, size=3, alpha=0.5)


@pytest.mark.parametrize(("p", "axis"), [(1, 1), (2, -1)])
def test_lp_normalization(p, axis):
    check("LpNormalization", [IMAGE], IMAGES, p=p, axis=axis)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", ["abcd", "abed"]),
        ("ij,jk", ["ab", "bc"]),
        ("ba", ["ab"]),
        ("...ii->...i", ["abcc"]),
        ("i,j->ji", ["a", "b"]),
        ("ij,ij->", ["ab", "ab"]),
        ("...ij, ...jk -> k...i", ["abcd", "1bde"]),
        ("ij,kl,jk,m->li", ["ab", "cd", "bc", "e"]),
    ],
)
def test_einsum(equation, shapes):
    sizes = calls("a b c d e", (2, 3, 4, 5, 6), (1, 1, 1, 1, 1), (3, 2, 19, 33, 7))
    operands = [fed(*(1 if name == "1" else name for name in shape)) for shape in shapes]
    check("Einsum", operands, sizes, equation=equation)


@pytest.mark.parametrize("equation", ["ij,jk", "ijk->i", "ij->ik", "ij->ii", "i.j"])
def test_malformed_equation_is_refused(equation):
    with pytest.raises(anyshape.ModelError, match="Einsum"):
        anyshape.compile(model_of("Einsum", [fed("a", "b")], equation=equation))


def recurrent_operands(gates, sides, hidden=5):
    weights = [random(sides, gates * hidden, width) / 2 for width in (3, hidden)]
    lengths = fed("n", dtype=np.int32, make=lambda shape, s: between(0, s["t"] + 1)(shape, s))
    state = fed(sides, "n", hidden)
    return [fed("t", "n", 3), *weights, random(sides, 2 * gates * hidden), lengths, state]


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize(
    ("direction", "given"), [("forward", 3), ("reverse", 4), ("bidirectional", 6)]
)
def test_recurrent_layer(op_type, gates, direction, given):
    operands = recurrent_operands(gates, 1 + (direction == "bidirectional"))[:given]
    check(op_type, operands, SEQUENCES, outputs=2, hidden_size=5, direction=direction)


def test_gru_that_resets_last():
    options = {"hidden_size": 5, "linear_before_reset": 1, "clip": 0.8}
    check("GRU", recurrent_operands(3, 1), SEQUENCES, outputs=2, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"clip": 0.7},
        {"input_forget": 1},
        {
            "activations": ["HardSigmoid", "Softsign", "LeakyRelu"],
            "activation_alpha": [0.3, 0.1],
            "activation_beta": [0.4],
        },
    ],
)
def test_lstm_with_peepholes(options):
    operands = [*recurrent_operands(4, 1), fed(1, "n", 5), random(1, 15)]
    check("LSTM", operands, SEQUENCES, outputs=3, hidden_size=5, **options)


def test_sequence_longer_than_the_input_is_refused():
    model = anyshape.compile(model_of("RNN", recurrent_operands(1, 1)[:5], hidden_size=5))
    with pytest.raises(anyshape.InputError, match="sequence_lens"):
        model(random(2, 1, 3), np.array([3], np.int32))


@pytest.mark.parametrize(
    ("parts", "length", "options"),
    [(1, None, {"onesided": 1}), (2, None, {"inverse": 1}), (2, np.array(12), {})],
)
def test_dft(parts, length, options):
    sizes = calls("n t", (1, 8), (3, 15), (2, 64))
    check("DFT", [fed("n", "t", parts), length], sizes, tolerance=1e-4, **options)


def test_stft():
    operands = [fed("n", "t", 1), np.array(5), random(16), np.array(16)]
    check("STFT", operands, calls("n t", (1, 16), (3, 45), (2, 203)))


def numpy_dft(function):
    def answers(_, feeds):
        results = [function(x[..., 0] + 1j * x[..., 1]) for feed in feeds for x in feed.values()]
        parts = [np.stack([y.real, y.imag][: 1 + np.iscomplexobj(y)], -1) for y in results]
        return [[y.astype(np.float32)] for y in parts]

    return answers


@pytest.mark.parametrize(
    ("function", "options"), [(np.fft.fft, {}), (np.fft.irfft, {"inverse": 1, "onesided": 1})]
)
@pytest.mark.parametrize("length", ["t", 9])
def test_dft_of_long_and_fixed_lengths(function, options, length):
    """A matrix for the longest would take 40 GB."""
    sizes = calls("n t", (2, 2), (0, 5), (1, 50_021))
    check("DFT", [fed("n", length, 2)], sizes, peer=numpy_dft(function), **options)


def test_group_norm_as_exporters_write_it():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        norm (float[n, 6, h, w] x) => (float[n, 6, h, w] y)
        <int64[3] groups = {0, 2, -1}, float[2] scale = {2, 3}, float[2] bias = {-1, 1}> {
            grouped = Reshape(x, groups)
            normal = InstanceNormalization(grouped, scale, bias)
            shape = Shape(x)
            y = Reshape(normal, shape)
        }
    """)
    compare(model, [{"x": IMAGE.draw(sizes)} for sizes in IMAGES])
