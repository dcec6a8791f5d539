"""Builds graphs of primitives, compiles them, and compares them with the interpreter."""

from unittest import mock

import numpy as np
from fences import fenced

from anyshape import dims
from anyshape.backends.cpu.backend import CpuBackend
from anyshape.compiler import Options, compile_module
from anyshape.graph import Module, TensorType
from anyshape.host.program import Launch, all_steps
from anyshape.loops import Kernel
from anyshape.primitives import GraphBuilder, interpret
from anyshape.primitives.sources import Parameter
from anyshape.runtime import executable, memory
from anyshape.target import resolve_target

# Either side of every vector width and of every tile's rows and columns.
EDGES = sorted({0, 1, 2, *(n + d for n in (4, 6, 8, 12, 16, 24, 32, 48, 64) for d in (-1, 0, 1))})
RUNNABLE = [n for n in ("cpu", "cpu:haswell", "cpu:x86-64") if resolve_target(n).runs_here]
_OTHER_DOTS = ("cpu:skylake-avx512", "cpu:alderlake", "cpu:cortex-a72")
EVERY_DOT = RUNNABLE + [name for name in _OTHER_DOTS if resolve_target(name).runs_here]


class LiveBuilder(GraphBuilder):
    """`live` makes a parameter of an array, which ends at a protected page."""

    def live(self, array):
        arrays = list(self.lineage())[-1].__dict__.setdefault("arrays", [])
        arrays.append(fenced(array))
        return self.emit(Parameter(len(arrays) - 1, TensorType(array.dtype, array.shape)))


def module_of(build, *specs):
    return module_and_parameters(build, *specs)[0]


def module_and_parameters(build, *specs):
    """A spec is a shape, of numbers and names, with an optional dtype in front."""
    types = []
    for spec in specs:
        has_dtype = spec and isinstance(spec[0], type | np.dtype)
        dtype, *shape = spec if has_dtype else (np.float32, *spec)
        sizes = tuple(dims.symbol(size) if isinstance(size, str) else size for size in shape)
        types.append(TensorType(np.dtype(dtype), sizes))
    names = tuple(f"x{n}" for n in range(len(types)))
    b = LiveBuilder(dims.Facts())
    results = build(b, *map(b.input, types, names))
    results = list(results) if isinstance(results, list | tuple) else [results]
    outputs = tuple(f"y{n}" for n in range(len(results)))
    arrays = getattr(b, "arrays", [])
    if arrays:
        names, types = (*names, "table"), [*types, TensorType(np.dtype(np.int64), (len(arrays),))]
        b.input(types[-1], names[-1])
    parameters = tuple(TensorType(array.dtype, array.shape) for array in arrays)
    return Module(b.finish(results), names, tuple(types), outputs, parameters), arrays


def table_of(arrays):
    return np.array([array.ctypes.data for array in arrays], np.int64)


def host_program(module, target=None):
    return compile_module(module, CpuBackend(target=target), until="host")


def program_of(build, *specs):
    return host_program(module_of(build, *specs))


def launched(program, kind=Kernel):
    """The kernel of each launch in main. Several launches may share one."""
    steps = [step for step in all_steps(program.main) if isinstance(step, Launch)]
    kernels = [program.kernels[step.kernel][0] for step in steps]
    return [kernel for kernel in kernels if isinstance(kernel, kind)]


def weights(b, *shape, live=False, dtype=np.float32):
    """Scaled so that a product with them keeps numbers near 1."""
    rng = np.random.default_rng(len(b.graph.nodes))
    array = (rng.standard_normal(shape) / shape[0] ** 0.5).astype(dtype)
    return b.live(array) if live else b.constant(array)


def fenced_block(size):
    array = fenced(np.full(size, 0xFF, np.uint8))  # all NaN
    return memory.Block(array.ctypes.data, array)


class Native:
    """One compilation. Inputs, outputs, weights, arena and scratch all end at a protected page."""

    def __init__(self, build, *specs, target="cpu", threads=2, precision="full"):
        self.module, self.parameters = module_and_parameters(build, *specs)
        self.rng = np.random.default_rng(0)
        target = resolve_target(target) if isinstance(target, str) else target
        backend, stages = CpuBackend(target=target), {}
        options = Options(precision=precision)
        image = compile_module(self.module, backend, options, observer=stages.__setitem__)
        self.program = stages["host"]
        with mock.patch.object(memory, "allocate", fenced_block):
            self.executable = backend.load(image, threads)

    def inputs(self, **sizes):
        values = {dims.Symbol.named(name): size for name, size in sizes.items()}
        arrays = []
        for declared in self.module.input_types:
            shape = [dims.evaluate(size, values) for size in declared.shape]
            if declared.dtype.kind in "iub":
                array = self.rng.integers(0, 2 if declared.dtype == bool else 256, shape)
            else:
                array = self.rng.standard_normal(shape)
            arrays.append(np.asarray(array).astype(declared.dtype))
        return [*arrays[:-1], table_of(self.parameters)] if self.module.parameters else arrays

    def run(self, arrays):
        self.executable._idle.clear()  # so that all memory is allocated for these sizes
        with (
            mock.patch.object(memory, "allocate", fenced_block),
            mock.patch.object(memory.Recycler, "take", lambda _, size: None),
            mock.patch.object(executable, "SMALL_OUTPUT_BYTES", 0),
            mock.patch.object(memory, "capacity_for", lambda size, is_output: size),
        ):
            return self.executable.run([fenced(array) for array in arrays])

    def check(self, arrays=None, tolerance=2e-5, **sizes):
        arrays = self.inputs(**sizes) if arrays is None else arrays
        for got, want in zip(self.run(arrays), interpret(self.module, arrays), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), sizes
            if want.dtype.kind in "iub":
                np.testing.assert_array_equal(got, want, err_msg=str(sizes))
            else:
                got, want = got.astype(float), want.astype(float)
                np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=str(sizes))
