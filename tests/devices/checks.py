"""Runs graphs and operators on the GPU, and compares them with NumPy."""

import numpy as np
from native import Native, module_and_parameters

from anyshape.backends.triton.cuda_backend import CudaBackend
from anyshape.compiler import compile_module
from anyshape.kit.operator import attribute_values, reference_results
from anyshape.primitives import interpret

# Relative and absolute, by the width of the float. bfloat16 has its own.
_TOLERANCES = {2: 4e-3, 4: 2e-5, 8: 1e-12}


def assert_close(got, want, tolerance=None, note=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), note
    if want.dtype.kind in "iub":
        np.testing.assert_array_equal(got, want, err_msg=note)
        return
    usual = 3e-2 if want.dtype.name == "bfloat16" else _TOLERANCES[want.dtype.itemsize]
    tolerance = usual if tolerance is None else tolerance
    got, want = got.astype(float), want.astype(float)
    np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=note)


class OnGpu:
    """One compilation of a graph of primitives."""

    inputs = Native.inputs

    def __init__(self, build, *specs):
        self.module, self.parameters = module_and_parameters(build, *specs)
        self.rng = np.random.default_rng(0)
        backend = CudaBackend("cuda")
        self.image = compile_module(self.module, backend)
        self.executable = backend.load(self.image, 1)

    @property
    def routines(self):
        return {cubin.name for cubin in self.image.cubins}

    def check(self, arrays=None, tolerance=None, **sizes):
        arrays = self.inputs(**sizes) if arrays is None else arrays
        results = self.executable.run(arrays)
        for number, pair in enumerate(zip(results, interpret(self.module, arrays), strict=True)):
            assert_close(*pair, tolerance, f"output {number} at {sizes}")


def call_operator(gpu, operator, **arguments):
    given = {k: gpu.tensor(x) if isinstance(x, np.ndarray) else x for k, x in arguments.items()}
    results = operator(**given)
    return [gpu.numpy(y) for y in (results if isinstance(results, tuple) else [results])]


def check_operator(gpu, operator, tolerance=None, **example):
    definition, arguments = operator.definition, operator.arguments(**example)
    inputs = arguments[: len(definition.inputs)]
    attributes = attribute_values(definition, arguments)
    both = (
        call_operator(gpu, operator, **example),
        reference_results(definition, inputs, attributes),
    )
    parts = [definition.defined(results, *inputs, **attributes) for results in both]
    note = str({name: getattr(x, "shape", x) for name, x in example.items()})
    for name, got, want in zip(definition.outputs, *parts, strict=True):
        assert_close(got, want, tolerance, f"{name} of {note}")
