"""Every row of the tables of weight formats and dots, as native code against NumPy."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from native import EVERY_DOT, RUNNABLE, Native, host_program, launched, module_of

from anyshape.backends.cpu.codegen import emit_program
from anyshape.backends.llvm.assembler import disassemble
from anyshape.graph.dtypes import FLOAT32, INT8, INT32, is_float
from anyshape.loops import MatmulKernel, dots
from anyshape.loops.dots import DOTS, select_dot
from anyshape.loops.weight_formats import FORMATS, Quantized
from anyshape.passes import weight_compression
from anyshape.passes.precision.lowering import format_of
from anyshape.passes.precision.nibbles import encode_nibbles
from anyshape.passes.weight_packing import dense_panels, pack_weights
from anyshape.primitives.dequantize import Dequantize
from anyshape.primitives.matmul import PanelMatMul
from anyshape.target import resolve_target
from anyshape.tiling.matmul import matmul_tile

# (inner, columns, block). The first has several cache blocks, the second needs no padding.
SHAPES = [(4099, 70, 32), (64, 16, 64), (40, 7, 16)]
# These lie on either side of a row tile, and of where a panel source starts to pack.
ROWS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 25, 601]


@pytest.fixture(scope="module")
def cache_folder(cache_of_wider_fixtures):
    """These tests share one cache, so that each micro-kernel is compiled once."""


@pytest.fixture(autouse=True)
def small_weights_are_compressed_too(monkeypatch):
    monkeypatch.setattr(weight_compression, "_FEWEST_ELEMENTS", 0)


def sized(format, block):
    return dataclasses.replace(format, block=block) if isinstance(format, Quantized) else format


def random_weights(b, format, inner, columns, largest=None):
    """Returns a `[columns, inner]` matrix that `format` holds, and no smaller format does."""
    rng = np.random.default_rng(0)
    if isinstance(format, Quantized):
        shape, span = (columns, -(-inner // format.block)), 2**format.bits
        words = rng.integers(0, 2**32, (*shape, format.block // format.per_word), np.uint32)
        header = [rng.random(shape, np.float32) * top for top in (1 / span / inner**0.5, span)]
        operands = map(b.constant, (words, *header[: format.header_words]))
        return b.slice(b.emit(Dequantize(format), *operands), 1, 0, inner)
    if is_float(format.dtype):
        stored = (rng.standard_normal((columns, inner)) / inner**0.5).astype(format.dtype)
    else:
        limits = np.iinfo(format.dtype)
        stored = rng.integers(limits.min, limits.max, (columns, inner), format.dtype, endpoint=True)
        stored[:2] = [[limits.min], [limits.max]]
        stored = stored.clip(-largest, largest) if largest else stored
    return b.constant(stored.astype(format.decoded))


def matmuls_with(format, dot):
    """Returns a model with a matmul for each of `SHAPES`, and the types of its inputs."""

    def build(b, *inputs):
        results = []
        for x, (inner, columns, block) in zip(inputs, SHAPES, strict=True):
            weights = random_weights(b, sized(format, block), inner, columns, dot.largest_right)
            left, right = (b.cast(y, dot.sum) for y in (x, b.transpose(weights, (1, 0))))
            results.append(b.matmul(left, right))
        in_loop_nest = b.add(b.cast(b.slice(weights, 0, 1, 1), dot.sum), left)
        return *results, in_loop_nest

    return build, *((dot.left, "m", inner) for inner, _, _ in SHAPES)


def check_format(format, target):
    dot = select_dot(format.decoded, target)
    native = Native(*matmuls_with(format, dot), target=target)
    kernels = launched(native.program, MatmulKernel)
    assert [(kernel.format, kernel.b.buffer.dtype, kernel.dot) for kernel in kernels] == [
        (sized(format, block), format.dtype, dot) for _, _, block in SHAPES
    ]
    inputs = native.inputs(m=13)
    if not is_float(dot.left):  # no instruction may saturate
        inputs[0][0] = np.iinfo(dot.left).max
    native.check(inputs)

    # A row has the same sums in every tile, whether the panel is packed or read in place.
    results = native.run(inputs)
    for m in ROWS:
        rows = np.arange(m) % 13
        for got, want in zip(native.run([x[rows] for x in inputs]), results, strict=True):
            assert np.array_equal(got, want[rows]), m

    # The format's own decoding of the packed panels agrees too.
    packed = pack_weights(native.module.graph, target)
    native.module = dataclasses.replace(native.module, graph=packed)
    native.check(inputs)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("int16", "nibbles")])
def test_every_format(name, target):
    target = resolve_target(target)
    if name == "float16" and not target.converts_halves:
        pytest.skip("without conversion instructions, weights stay float32")
    check_format(FORMATS[name], target)


def panel_matmuls(format, dot, target):
    """Returns a model that multiplies by random panels, as a lower precision would store them."""

    def build(b, *inputs):
        rng, results = np.random.default_rng(0), []
        for x, columns in zip(inputs, (70, 16), strict=True):
            shape = columns, x.shape[1] // format.block * format.block_elements
            if format.dtype.kind == "i":
                most = dot.largest_right or np.iinfo(format.dtype).max
                stored = rng.integers(-most, most + 1, shape).astype(format.dtype)
            elif is_float(format.dtype):
                stored = rng.standard_normal(shape).astype(format.dtype)
            else:
                levels = rng.integers(-127, 128, (columns, x.shape[1]), np.int8)
                stored = b.known(encode_nibbles(b, format, b.constant(levels[:2])))
                stored = np.stack([np.roll(stored[n % 2], 9 * n) for n in range(columns)])
            terms = dot.terms if format.block == 1 else 1
            width = matmul_tile(target, 4, columns).width
            panels = dense_panels(b, b.constant(stored.T.copy()), width, terms)
            results.append(b.emit(PanelMatMul(columns, format, dot), x, panels))
        return results

    return build, (dot.left, "m", 16_384), (dot.left, "m", 64)


@pytest.mark.parametrize("target", EVERY_DOT)
@pytest.mark.parametrize("precision", ["half", "int8", "int4"])
def test_the_formats_of_lower_precisions(precision, target):
    format = format_of(precision, target := resolve_target(target))
    dot = select_dot(format.decoded, target, lambda most: most >= 127)
    native = Native(*panel_matmuls(format, dot, target), target=target)
    for m in (1, 3, 4, 13, 200):
        inputs = native.inputs(m=m)
        inputs[0][0] = 0 if is_float(dot.left) else np.iinfo(dot.left).min or np.iinfo(dot.left).max
        native.check(inputs, 1e-3)


def decode_e2m1(b, field):
    """Moves the sign, exponent and mantissa of a 4-bit float to their places in a float16."""

    def moved(mask, places):
        part = b.apply("bit_and", field, b.literal(mask, INT32))
        return b.apply("shift_left", part, b.literal(places, INT32))

    half = b.convert(b.apply("bit_or", moved(8, 12), moved(7, 9)), np.dtype(np.uint16))
    tiny = b.convert(b.reinterpret(half, np.dtype(np.float16)), FLOAT32)
    return b.apply("mul", tiny, b.literal(2.0**14, FLOAT32))


@pytest.mark.parametrize("target", RUNNABLE)
def test_a_new_format_is_one_row_and_one_decoder(target):
    fp4 = Quantized("fp4", bits=4, decoder=decode_e2m1)
    check_format(fp4, resolve_target(target))

    every_field = np.array([[0x76543210, 0xFEDCBA98]], np.uint32)
    np.testing.assert_array_equal(
        sized(fp4, 16).dequantize(every_field, np.ones(1, np.float32)),
        np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    )


def oldest_target_with(dot):
    names = {"neon": "cortex-a72", "dotprod": "neoverse-n1", "sse2": "x86-64"}
    name = "x86-64-v4" if "512" in dot.feature else names.get(dot.feature, "haswell")
    base, added = resolve_target(f"cpu:{name}"), {dot.feature}
    return dataclasses.replace(base, features=base.features | added, lacks=base.lacks - added)


@pytest.mark.parametrize("dot", [dot for dot in DOTS if dot.feature], ids=lambda dot: dot.feature)
def test_a_cpu_with_the_feature_gets_the_dot(dot):
    target = oldest_target_with(dot)
    assert select_dot(dot.right, target, lambda most: most == dot.largest_right) == dot
    program = host_program(module_of(*panel_matmuls(FORMATS[dot.right.name], dot, target)), target)
    mnemonic = "mla" if dot.instruction == "shift_multiply_add" else dot.instruction
    assert mnemonic in disassemble(emit_program(program, target), target)


@pytest.mark.parametrize("dot", [d for d in DOTS if d.instruction == "shift_multiply_add"], ids=str)
def test_the_portable_int8_dots_are_exact(dot, monkeypatch):
    monkeypatch.setattr(dots, "DOTS", [dataclasses.replace(dot, feature=None)])
    check_format(FORMATS[INT8.name], resolve_target("cpu"))
