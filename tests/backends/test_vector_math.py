import ctypes
import functools
import itertools
import math
import re

import numpy as np
import pytest

from anyshape.backends.cpu.derived_math import MATH_FUNCTIONS, math_function
from anyshape.backends.cpu.scalars import memory_type
from anyshape.backends.llvm import ir
from anyshape.backends.llvm.assembler import assemble, disassemble
from anyshape.loops.functions import FUNCTIONS
from anyshape.runtime.loader import Library
from anyshape.target import resolve_target

# The largest error allowed, in units in the last place of the true result.
ULP_BOUNDS = {
    np.float32: {
        "exp": 2.5,
        "log": 1.5,
        "tanh": 7,
        "erf": 7,
        "sin": 1,
        "cos": 1,
        "tan": 1,
        "pow": 1,
    },
    np.float64: {"exp": 1.5, "log": 1.5, "pow": 1},
}
OTHER_ULP_BOUND, AVX512_ERF_ULP_BOUND = 4, 3

WIDTHS = (0, 2, 16)
MORE_WIDTHS = (1, 4, 8, 32, 64)  # for the functions that work on whole registers
LARGEST = float(np.finfo(np.float32).max)

every_function = pytest.mark.parametrize("name", MATH_FUNCTIONS)
every_type = pytest.mark.parametrize("dtype", ULP_BOUNDS)


def loop_over_arrays(target, name, dtype, lanes):
    module, element = ir.Module(target), memory_type(np.dtype(dtype))
    parameters = [ir.I64, *[ir.PTR] * (1 + FUNCTIONS[name].arity)]
    fn = module.function("loop", ir.VOID, parameters, exported=True)
    count, result, *sources = fn.parameters
    with fn.loop(0, count, max(lanes, 1)) as index:
        operands = [fn.load(fn.at(x, index, element), element.times(lanes)) for x in sources]
        fn.store(fn.at(result, index, element), math_function(name, element)(*operands))
    return str(module)


class Compiled:
    def __init__(self, target):
        self.target = target
        self.library = functools.cache(
            lambda *key: Library(assemble(loop_over_arrays(target, *key), target))
        )

    def bound(self, name, dtype):
        if (name, dtype) == ("erf", np.float32) and "avx512dq" in self.target.features:
            return AVX512_ERF_ULP_BOUND
        oracle_error = np.finfo(dtype).eps == np.finfo(np.longdouble).eps
        return 0 if name == "rem" else ULP_BOUNDS[dtype].get(name, OTHER_ULP_BOUND) + oracle_error

    def __call__(self, name, *operands, dtype=np.float32, lanes=16):
        arrays = [np.pad(np.asarray(x, dtype), (0, -len(x) % 64)) for x in operands]
        result = np.empty_like(arrays[0])
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(arrays)))
        function = signature(self.library(name, dtype, lanes).address("loop"))
        function(result.size, *(x.ctypes.data for x in (result, *arrays)))
        return result[: len(operands[0])]


@pytest.fixture(scope="module", params=["cpu", "cpu:haswell", "cpu:x86-64"])
def compiled(request):
    target = resolve_target(request.param)
    if not target.runs_here:
        pytest.skip(f"this machine cannot run code for {request.param}")
    return Compiled(target)


@functools.cache
def samples(name, dtype):
    """Every magnitude, the ranges where the functions bend, and the roots of sin and cos."""
    whole, rng = f"u{np.dtype(dtype).itemsize}", np.random.default_rng(0)
    many = 100_000 if dtype == np.float32 and name in "exp log tanh erf sin cos".split() else 8_000
    every_magnitude = rng.integers(np.array(np.inf, dtype).view(whole), size=2 * many, dtype=whole)
    multiples = np.concatenate([np.arange(many // 5), rng.integers(3_000_000, size=many // 3)])
    ranges = [np.linspace(0, end, many) for end in (1.5, 10, 180, 750)]
    near_one = 1 + np.outer([-1, 1], 2.0 ** -np.linspace(1, 53, 500)).ravel()
    parts = [every_magnitude.view(dtype), multiples * (np.pi / 2), near_one, *ranges]
    positive = np.concatenate(parts).astype(dtype)
    x = np.concatenate([positive, -positive])
    if FUNCTIONS[name].arity == 1:
        return [x]
    others = [rng.permutation(x), rng.normal(0, 3, x.size), rng.integers(-30, 30, x.size)]
    return [np.tile(x, 3), np.concatenate(others).astype(dtype)]


def reference(name, operands, dtype):
    wide = np.float64 if dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name].on_arrays(*(np.asarray(x, dtype).astype(wide) for x in operands))
        return exact, exact.astype(dtype)


def ulp_errors(name, operands, result):
    (exact, rounded), info = reference(name, operands, result.dtype), np.finfo(result.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    _, exponent = np.frexp(np.maximum(np.abs(exact[finite]), info.smallest_normal))
    unit = np.ldexp(exact.dtype.type(1), exponent - info.nmant - 1)
    return np.abs(result[finite] - exact[finite]) / unit


@every_function
@every_type
def test_error_is_within_the_bound(compiled, name, dtype):
    result = compiled(name, *samples(name, dtype), dtype=dtype)
    assert ulp_errors(name, samples(name, dtype), result).max() <= compiled.bound(name, dtype)


@every_function
@every_type
def test_zeros_infinities_and_nan_are_exact(compiled, name, dtype):
    special, arity = [0.0, math.inf, math.nan], FUNCTIONS[name].arity
    special += [1, 4, 0.5, 3, 2.0**40] if arity == 2 else []
    operands = np.array([*itertools.product([*special, *np.negative(special)], repeat=arity)]).T
    result, (_, expected) = compiled(name, *operands, dtype=dtype), reference(name, operands, dtype)
    np.testing.assert_array_equal(result, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(result[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", ["exp", "erf", "log", "tanh", "sin", "cos", "asinh", "pow", "rem"])
def test_result_does_not_depend_on_the_width(compiled, name):
    operands = np.random.default_rng(0).choice(samples(name, np.float32), 4096, axis=1)
    for lanes in WIDTHS + MORE_WIDTHS * (name in ("exp", "erf")):
        narrow, usual = compiled(name, *operands, lanes=lanes), compiled(name, *operands)
        np.testing.assert_array_equal(narrow, usual)


def test_exp_of_a_masked_score_is_exactly_zero(compiled):
    result = compiled("exp", [-LARGEST, -1e30, -1e9, -65504, -1e4, -176, -150, -104.5])
    assert not result.view(np.uint32).any()


@every_type
@pytest.mark.parametrize("name", ["log", "acos", "acosh"])
def test_a_root_at_one_is_exact(compiled, name, dtype):
    assert not any(compiled(name, [1.0], dtype=dtype).tobytes())


@every_type
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_never_pass_one(compiled, name, dtype):
    assert np.abs(compiled(name, *samples(name, dtype), dtype=dtype)).max() == 1


@every_type
@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_saturation_is_exact(compiled, name, dtype):
    """GELU multiplies `1 + erf(x)` by `x`, however large."""
    x = np.array([9.1 if dtype == np.float32 else 19.5, 100, 1e20, LARGEST])
    assert (compiled(name, x, dtype=dtype) == 1).all()
    assert (compiled(name, -x, dtype=dtype) == -1).all()


@pytest.mark.parametrize("cpu", ["x86-64", "haswell", "skylake-avx512", "neoverse-n1"])
def test_only_huge_angles_and_quotients_call_a_library(cpu):
    target = resolve_target(f"cpu:{cpu}")
    for name, dtype in itertools.product(MATH_FUNCTIONS, ULP_BOUNDS):
        listing = disassemble(loop_over_arrays(target, name, dtype, 8), target)
        calls = re.findall(r"^\s+(?:callq?|blr?)\s", listing, re.MULTILINE)
        is_precise_power = (name, dtype) == ("pow", np.float64)
        assert len(calls) == (name in ("sin", "cos", "tan", "rem") or is_precise_power), name
