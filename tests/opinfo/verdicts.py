"""Runs one sample through one way into anyshape, and judges the result."""

import copy
import re
import warnings
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import counters
from torch.utils import _pytree as pytree

import anyshape
from anyshape.frontends.aten.torch_calls import TorchCall
from anyshape.pytorch.training.operators import training_operators

NATIVE, FALLBACK, EXACTER = "native", "with fallbacks", "more exact"
BROKEN, EAGER, REFUSED = "graph break", "left to PyTorch", "refused"
CRASHED, WRONG = "crashed", "wrong"
VERDICTS = (NATIVE, FALLBACK, EXACTER, BROKEN, EAGER, REFUSED, CRASHED, WRONG)

WAYS = {
    "compile": anyshape.compile,
    "backend": lambda module, _: torch.compile(module, backend="anyshape"),
}
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float64: 1e-7}
# Which of several equal elements these pick is unspecified. Each has its default axis.
_WITH_TIES = {"topk": (2, -1), "kthvalue": (2, -1), "median": (1, -1), "nanmedian": (1, -1)}


def judge(sample, way):
    """Returns a verdict and its reason, or None if PyTorch itself cannot run the sample."""
    module, tensors = sample.module(), sample.tensors()
    torch.compiler.reset()
    counters.clear()
    with (
        torch.set_grad_enabled(sample.has_gradients),
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(TorchCall, "__call__", _noting(calls := [])),
    ):
        warnings.simplefilter("always")
        try:
            wanted = _observe(sample, _with_our_masks(sample, module), tensors)
        except Exception:
            return None
        try:
            got = _observe(sample, WAYS[way](module, copy.deepcopy(tensors)), tensors)
        except Exception as error:
            return REFUSED if isinstance(error, anyshape.Error) else CRASHED, repr(error)
        difference = _difference(sample, got, wanted)
        if difference and not _is_exact(sample, got, wanted):
            return WRONG, difference
    if left := [str(w.message) for w in caught if "anyshape leaves" in str(w.message)]:
        return EAGER, left[0]
    # `anyshape.compile` warns of its own breaks, and Dynamo also counts the attempts that it drops.
    if way == "backend" and (breaks := [*counters["graph_break"], *counters["unimplemented"]]):
        return BROKEN, breaks[0]
    if difference:
        return EXACTER, difference
    return (FALLBACK, " ".join(calls)) if calls else (NATIVE, "")


def _with_our_masks(sample, module):
    """In training, a dropout's mask follows from one key, and is not the one of eager mode."""
    if not (sample.has_gradients and re.search("dropout|attention", sample.name)):
        return module

    def run(*inputs):
        with enable_python_dispatcher(), training_operators(is_traced=False):
            return module(*inputs)

    return run


def _noting(calls, original=TorchCall.__call__):
    def call(self, *arrays):
        calls.append(self.short_name)
        return original(self, *arrays)

    return call


def _observe(sample, run, tensors):
    """The results, and the inputs as the call leaves them."""
    inputs = copy.deepcopy(tensors)  # with their strides and offsets
    torch.manual_seed(0)
    results = run(*inputs)
    if sample.has_gradients:
        return _with_gradients(results, inputs)
    if sample.name in _WITH_TIES and isinstance(results, tuple):
        results = results[0], _picked(sample, inputs[0], results[1])
    return pytree.tree_leaves([list(results) if isinstance(results, tuple) else results, inputs])


def _with_gradients(results, inputs):
    """The results that need a gradient, and the inputs' gradients for random ones of theirs."""
    results = [y for y in pytree.tree_leaves(results) if torch.is_tensor(y) and y.requires_grad]
    leaves, generator = [x for x in inputs if x.requires_grad], torch.Generator().manual_seed(0)
    given = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in results]
    found = torch.autograd.grad(results, leaves, given, materialize_grads=True)
    return [x.detach() for x in (*results, *found)]


def _is_exact(sample, got, wanted):
    """Whether `got` is the result in float64, which eager mode misses by its own rounding."""
    wide = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in sample.tensors()
    ]
    try:
        exact = _observe(sample, sample.module(), wide)
    except Exception:
        return False
    pairs = zip(exact, wanted, strict=True)
    return not _difference(
        sample, got, [x.to(y.dtype) if torch.is_tensor(y) else x for x, y in pairs]
    )


def _picked(sample, x, indices):
    place, default = _WITH_TIES[sample.name]
    axis = sample.args[place] if len(sample.args) > place else sample.kwargs.get("dim", default)
    indices = indices if indices.ndim == x.ndim else indices.unsqueeze(axis)
    return x.gather(axis, indices)


def _difference(sample, got, wanted):
    if len(got) != len(wanted):
        return f"{len(got)} results and inputs, expected {len(wanted)}"
    for place, (a, b) in enumerate(zip(got, wanted, strict=True)):
        if type(a) is not type(b):
            return f"result {place} is {type(a).__name__}, expected {type(b).__name__}"
        if not isinstance(b, torch.Tensor | int | float | complex):
            if a != b:
                return f"result {place} is {a!r}, expected {b!r}"
            continue
        if sample.info.has_nondeterministic_output:  # uninitialised memory
            a, b = torch.zeros_like(a), torch.zeros_like(b)
        tolerance = _tolerance(sample, b)
        try:
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            return f"result {place}: {_examples(a, b, tolerance) or error}"
    return None


def _examples(a, b, tolerance):
    if not torch.is_tensor(b) or (a.shape, a.dtype, a.layout) != (b.shape, b.dtype, torch.strided):
        return None
    differs = ~torch.isclose(a, b, tolerance, tolerance, equal_nan=True) if tolerance else a != b
    places = differs.nonzero().tolist()
    some = places[:: len(places) // 4 + 1]
    listed = (f"{a[tuple(at)].item():.6g} for {b[tuple(at)].item():.6g} at {at}" for at in some)
    return f"{len(places)} of {b.numel()} differ: {', '.join(listed)}"


def _tolerance(sample, result):
    """That of the narrowest float among the inputs and the result. Integers must be equal."""
    result = torch.as_tensor(result)
    if not (result.is_floating_point() or result.is_complex()):
        return 0
    floats = [x.dtype for x in (result, *sample.tensors()) if x.is_floating_point()]
    return max((_TOLERANCES.get(dtype, 1e-4) for dtype in floats), default=1e-4)
