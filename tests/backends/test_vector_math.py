import ctypes
import functools
import math
import re

import numpy as np
import pytest

from anyshape.backends.cpu.vector_math import FLOAT32_FUNCTIONS
from anyshape.backends.llvm import ir
from anyshape.backends.llvm.assembler import assemble, disassemble
from anyshape.runtime.loader import Library
from anyshape.target import resolve_target

# The largest error allowed, in units in the last place of the true result.
ULP_BOUNDS = {"exp": 2.5, "log": 1.5, "tanh": 7, "erf": 7, "sin": 1, "cos": 1}
AVX512_ULP_BOUNDS = ULP_BOUNDS | {"erf": 3}

REFERENCES = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sin": np.sin,
    "cos": np.cos,
}
WIDTHS = (0, 1, 2, 4, 8, 16, 32, 64)
LARGEST = float(np.finfo(np.float32).max)

every_function = pytest.mark.parametrize("name", FLOAT32_FUNCTIONS)


def loops_over_arrays(target, names, widths):
    module = ir.Module(target.features)
    for name in names:
        for lanes in widths:
            parameters = [ir.PTR, ir.PTR, ir.I64]
            fn = module.function(f"{name}_by_{lanes}", ir.VOID, parameters, exported=True)
            source, result, count = fn.parameters
            with fn.loop(0, count, max(lanes, 1)) as index:
                x = fn.load(fn.at(source, index, ir.F32), ir.F32.times(lanes))
                fn.store(fn.at(result, index, ir.F32), FLOAT32_FUNCTIONS[name](x))
    return str(module)


class Compiled:
    def __init__(self, target):
        self.bounds = AVX512_ULP_BOUNDS if "avx512dq" in target.features else ULP_BOUNDS
        text = loops_over_arrays(target, FLOAT32_FUNCTIONS, WIDTHS)
        self.library = Library(assemble(text, target))

    def __call__(self, name, numbers, lanes=16):
        x = np.pad(np.asarray(numbers, np.float32), (0, -len(numbers) % max(WIDTHS)))
        result = np.empty_like(x)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        function = signature(self.library.address(f"{name}_by_{lanes}"))
        function(x.ctypes.data, result.ctypes.data, x.size)
        return result[: len(numbers)]


@pytest.fixture(scope="module", params=["cpu", "cpu:haswell", "cpu:x86-64"])
def compiled(request):
    target = resolve_target(request.param)
    if not target.runs_here:
        pytest.skip(f"this machine cannot run code for {request.param}")
    return Compiled(target)


@functools.cache
def samples():
    """Every magnitude, the ranges where the functions bend, and the roots of sin and cos."""
    every_magnitude = np.arange(0, 0x7F800000, 9973, dtype=np.uint32).view(np.float32)
    roots = np.concatenate([np.arange(20_000), np.arange(20_000, 3_000_000, 101)]) * (np.pi / 2)
    ranges = [np.linspace(0, end, 100_000) for end in (1.5, 10, 180)]
    positive = np.concatenate([every_magnitude, roots, *ranges]).astype(np.float32)
    return np.concatenate([positive, -positive])


def reference(name, x):
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](np.asarray(x, np.float32).astype(np.float64))
        return exact, exact.astype(np.float32)


def ulp_errors(name, x, result):
    exact, rounded = reference(name, x)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    _, exponent = np.frexp(np.maximum(np.abs(exact[finite]), 2.0**-126))
    return np.abs(result[finite] - exact[finite]) / np.ldexp(1.0, exponent - 24)


@every_function
def test_error_is_within_the_bound(compiled, name):
    assert ulp_errors(name, samples(), compiled(name, samples())).max() <= compiled.bounds[name]


@every_function
def test_zeros_infinities_and_nan_are_exact(compiled, name):
    x = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan]
    result, (_, expected) = compiled(name, x), reference(name, x)
    np.testing.assert_array_equal(result, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(result[numbers]), np.signbit(expected[numbers]))


@every_function
def test_result_does_not_depend_on_the_width(compiled, name):
    x = np.random.default_rng(0).choice(samples(), 4096)
    for lanes in WIDTHS:
        np.testing.assert_array_equal(compiled(name, x, lanes), compiled(name, x))


def test_exp_of_a_masked_score_is_exactly_zero(compiled):
    result = compiled("exp", [-LARGEST, -1e30, -1e9, -65504, -1e4, -176, -150, -104.5])
    assert not result.view(np.uint32).any()


def test_log_of_one_is_exactly_zero(compiled):
    assert compiled("log", [1.0]).view(np.uint32) == 0


@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_never_pass_one(compiled, name):
    assert np.abs(compiled(name, samples())).max() == 1


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_saturation_is_exact(compiled, name):
    """GELU multiplies `1 + erf(x)` by `x`, however large."""
    x = np.array([9.1, 100, 1e20, LARGEST])
    assert (compiled(name, x) == 1).all()
    assert (compiled(name, -x) == -1).all()


@every_function
@pytest.mark.parametrize("cpu", ["x86-64", "haswell", "skylake-avx512", "neoverse-n1"])
def test_only_huge_angles_call_a_library(name, cpu):
    target = resolve_target(f"cpu:{cpu}")
    listing = disassemble(loops_over_arrays(target, [name], [16]), target)
    calls = re.findall(r"^\s+(?:callq?|blr?)\s", listing, re.MULTILINE)
    assert len(calls) == (name in ("sin", "cos"))
