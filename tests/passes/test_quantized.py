"""Quantized layers must multiply and store bytes, stay right, and leave their near misses alone."""

from dataclasses import replace

import numpy as np
import pytest
from native import RUNNABLE, Native, launched, program_of

from anyshape.frontends.layers.convolution import add_bias, apply_filters
from anyshape.frontends.layers.pooling import pool_maxima
from anyshape.frontends.layers.windows import Sliding, channels_first, channels_last, patches
from anyshape.graph.dtypes import FLOAT32, INT8, UINT8
from anyshape.loops import AttentionKernel, MatmulKernel, dots
from anyshape.loops.dots import select_dot
from anyshape.target import resolve_target

RNG = np.random.default_rng(0)
TARGETS = [*RUNNABLE, *(name for name in ["cpu:alderlake"] if resolve_target(name).runs_here)]


def data(b, number, dtype=FLOAT32):
    return b.constant(number, dtype, is_data=True)


def real(b, q, zero, scale):
    return b.dequantize(q, data(b, zero, q.dtype), data(b, scale))


def rounded(b, y, zero, scale, dtype):
    return b.quantize(b.div(y, data(b, scale)), data(b, zero, dtype), dtype)


def windows(x):
    return [Sliding(size, 3, before=1, after=1) for size in x.shape[2:]]


def convolved(b, x, outputs, groups=1):
    raw = RNG.integers(-128, 128, (outputs, x.shape[1] // groups, 3, 3), np.int8)
    filters = real(b, b.constant(raw), 0, 2.0 ** -RNG.integers(9, 11, (outputs, 1, 1, 1)))
    sums = apply_filters(b, patches(b, channels_last(b, x), windows(x)), filters, groups)
    return channels_first(b, add_bias(b, sums, data(b, RNG.integers(-9, 9, outputs) / 4)))


@pytest.mark.parametrize("target", [*TARGETS, "signed"])
@pytest.mark.parametrize("dtype", [UINT8, INT8])
def test_a_network_multiplies_and_stores_only_bytes(target, dtype, monkeypatch):
    if target == "signed":  # Arm's instructions take int8 activations
        portable = (dot for dot in dots.DOTS if dot.instruction.endswith("multiply_add"))
        rows = (dot for dot in portable if dot.left != UINT8)
        monkeypatch.setattr(dots, "DOTS", [replace(dot, feature=None) for dot in rows])
        target = "cpu"

    def build(b, q):
        first = rounded(b, b.apply("max", convolved(b, real(b, q, 99, 0.25), 32), 0), 3, 0.5, dtype)
        x = real(b, first, 3, 0.5)
        x = real(b, rounded(b, pool_maxima(b, x, windows(x)), 3, 0.5, dtype), 3, 0.5)
        y = real(b, rounded(b, convolved(b, x, 32, groups=32), 77, 0.25, dtype), 77, 0.25)
        y = real(b, rounded(b, convolved(b, y, 32), 100, 1, dtype), 100, 1)
        return rounded(b, b.add(x, y), 120, 2, dtype)

    native = Native(build, (dtype, "n", 3, "h", "w"), target=target)
    kernels = launched(native.program)
    assert [k.dot.terms for k in kernels if isinstance(k, MatmulKernel)] == [4, 4]
    assert not any(store.dtype == FLOAT32 for kernel in kernels for store in kernel.stores)
    for n, h, w in ((1, 1, 1), (2, 5, 9), (1, 20, 17)):
        native.check(n=n, h=h, w=w)


def layer(b, q, zero, scale):
    weights = real(b, b.constant(RNG.integers(-128, 128, (q.shape[1], 32), np.int8)), 0, scale)
    return rounded(b, b.matmul(real(b, q, zero, scale), weights), zero + 1, scale * 2, UINT8)


def test_layers_that_differ_only_in_their_scales_share_a_kernel():
    program = program_of(lambda b, q: layer(b, layer(b, q, 5, 0.01), 6, 0.02), (UINT8, "m", 32))
    first, second = launched(program)
    assert first is second


@pytest.mark.parametrize(("terms", "lane"), [(33_025, 4), (33_026, 1)])
def test_a_sum_that_could_wrap_stays_in_floats(terms, lane):
    def build(b, q):
        weights = real(b, b.constant(np.full((terms, 2), 255, np.uint8)), 0, 1)
        return b.matmul(real(b, q, 0, 1), weights)

    native = Native(build, (UINT8, "m", terms))
    assert [k.dot.terms for k in launched(native.program) if isinstance(k, MatmulKernel)] == [lane]
    native.check([np.full((2, terms), 255, np.uint8)], tolerance=1e-3)


def test_scales_that_vary_along_the_sum_stay_in_floats():
    def build(b, q):
        raw = b.constant(RNG.integers(-128, 128, (20, 20), np.int8))
        return b.matmul(real(b, q, 9, 2**-7), real(b, raw, 0, 2.0 ** -RNG.integers(5, 9, (20, 1))))

    native = Native(build, (UINT8, "m", 20))
    assert [kernel.dot.terms for kernel in launched(native.program)] == [1]
    native.check(m=7)


def test_quantized_attention_still_stores_no_scores():
    def build(b, q):
        x = real(b, q, 128, 2**-7)
        return b.matmul(b.softmax(b.matmul(x, b.transpose(x, (1, 0))), [1]), x)

    assert list(map(type, launched(program_of(build, (UINT8, "m", 16))))) == [AttentionKernel]


@pytest.mark.parametrize("dtype", [UINT8, INT8])
@pytest.mark.parametrize("zero", [0, 1, 126])
def test_quantizing_rounds_halves_to_even_and_saturates(dtype, zero):
    steps = [*np.arange(-300, 300, 0.25), 1e30, -1e30, np.inf, -np.inf, np.nan, 0.49999997]
    native = Native(lambda b, x: b.quantize(x, zero, dtype), ("n",))
    native.check([np.array(steps, np.float32)])


@pytest.mark.parametrize("cpu", ["cascadelake", "icelake-server", "sapphirerapids", "alderlake"])
def test_cpus_with_vnni_use_it(cpu):
    assert select_dot(INT8, resolve_target(f"cpu:{cpu}")).instruction == "vpdpbusd"


def test_weights_that_are_too_large_to_evaluate_are_summed_in_init():
    def build(b, q):
        repeated = b.broadcast_to(
            b.constant(RNG.integers(-9, 9, (1, 2100, 3), np.int8)), (700, 2100, 3)
        )
        weights = b.reshape(b.transpose(repeated, (1, 0, 2)), (2100, 2100))
        return b.matmul(real(b, q, 7, 0.5), real(b, weights, 0, 0.5))

    Native(build, (UINT8, "m", 2100)).check(m=2)


@pytest.mark.parametrize("target", ["cpu:haswell", "cpu:skylake-avx512", "cpu:nehalem"])
@pytest.mark.parametrize("weight", [64, -64, 65, -65])
def test_the_saturating_instruction_gets_only_weights_that_cannot_saturate_it(target, weight):
    if not resolve_target(target).runs_here:
        pytest.skip(f"this machine cannot run {target}")

    def build(b, q):
        weights = b.constant(np.full((40, 8), weight, np.int8))
        return b.matmul(real(b, q, 0, 1), real(b, weights, 0, 1))

    native = Native(build, (UINT8, "m", 40), target=target)
    (kernel,) = launched(native.program)
    assert kernel.dot.instruction == ("pmaddubsw" if abs(weight) == 64 else "pmaddwd")
    native.check([np.full((7, 40), 255, np.uint8)], tolerance=0)
