"""Corrects torch's tracer where the graph that it records would not mean what eager mode does."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx.experimental.symbolic_shapes import guard_scalar

from anyshape.compiler import without_collections
from anyshape.errors import UnsupportedError
from anyshape.pytorch.capture.layouts import memory_order

aten = torch.ops.aten
Result = TypeVar("Result")

_COMPOSITE_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
_RESIZES = [
    getattr(aten, name)
    for name in "upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d "
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d".split()
]
_RESIZES_BACK = [getattr(aten, f"{resize.__name__}_backward").default for resize in _RESIZES]


class UnfoldWrittenError(UnsupportedError):
    """Functionalization undoes `unfold` by its gradient, which zeroes all outside the windows."""


def refuse_unfold_backward(*_: Any) -> None:
    raise UnfoldWrittenError("unfold_backward is not supported")


def run_aot_autograd(trace: Callable[[], Result]) -> Result:
    """Calls `trace`, which runs AOTAutograd with `decompositions()` in a Dynamo backend.

    While it traces, torch replaces some composite operators by Python versions. Those for
    interpolation round coordinates differently, and that for dropout draws other numbers.
    """
    kernels: dict[Any, Any] = {aten.dropout.default: None, aten.bernoulli_.float: _bernoulli}
    # The Python versions of the margin losses add a term that is NaN, which eager mode skips.
    kernels |= {
        aten.multi_margin_loss.default: None,
        aten.multilabel_margin_loss_forward.default: None,
    }
    for resize in _RESIZES:
        kernels |= {resize.default: None, resize.vec: functools.partial(_resize, resize.default)}
    with (
        composite_kernels(kernels),
        # The tokens that order effects stay inside the graph, and are not among its arguments.
        functorch_config.patch(unlift_effect_tokens=True),
        # An unread draw is no dead code: it moves the generator.
        inductor_config.patch(fallback_random=True),
        # Dynamo lets a tensor stand for an integer, as in `narrow`.
        mock.patch.object(TracingContext.get().fake_mode, "allow_scalar_outputs", True),
        # A float that cannot vary has its guard. torch would trace again just to drop its input.
        mock.patch.object(TensorifyState, "should_specialize", lambda _: True),
        without_collections(),
        # Some of torch's own shape functions for these take no symbolic sizes.
        mock.patch.dict(op_implementations_dict, dict.fromkeys(_RESIZES_BACK, _before_resize)),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Error detected in")  # the error itself follows
        try:
            return trace()
        except UnfoldWrittenError:
            with composite_kernels({aten.unfold.default: _unfold_by_strides}):
                return trace()


@contextlib.contextmanager
def composite_kernels(kernels: Mapping[Any, Any]) -> Iterator[None]:
    """Sets each operator's kernel in the Python dispatcher. None leaves it to eager mode's."""
    originals = {op: dict(op.py_kernels) for op in kernels}
    try:
        for op, kernel in kernels.items():
            for key in _COMPOSITE_KEYS:
                op.py_kernels.pop(key, None)
            op.py_kernels.update(dict.fromkeys(_COMPOSITE_KEYS if kernel else (), kernel))
            op._dispatch_cache.clear()
        yield
    finally:
        for op, original in originals.items():
            op.py_kernels.clear()
            op.py_kernels.update(original)
            op._dispatch_cache.clear()


def _resize(op: Any, x: torch.Tensor, counts: Any, *options: Any) -> Any:
    *aligned, scales = options
    counts = upsample_compute_output_size(x.shape, counts, scales)  # type: ignore[no-untyped-call]
    return op(x, counts, *aligned, *(scales or ()))


def _before_resize(mode: Any, op: Any, gradient: torch.Tensor, _: Any, shape: Any, *__: Any) -> Any:
    return gradient.new_empty(shape)


def _bernoulli(x: torch.Tensor, p: float = 0.5, *, generator: Any = None) -> torch.Tensor:
    """The operator fills `x` in the order of its memory, but its functional form row by row."""
    order = memory_order(x)
    drawn = aten.bernoulli.p(x.permute(order), p, generator=generator)
    return x.copy_(drawn.movedim(sorted(order), order))


def _unfold_by_strides(x: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    shape, strides = [*x.shape, size], [*x.stride(), x.stride(dim)]
    dim %= x.ndim
    shape[dim], strides[dim] = (shape[dim] - size) // step + 1, strides[dim] * step
    return x.as_strided(shape, strides)


@functools.cache
def correct_dynamo() -> None:
    """Corrects `round(n, -1)` and `//` on symbolic numbers, and the rank of `unique_consecutive`.

    Dynamo decides branches with them before it calls a backend, so this lasts for the process.
    """
    torch.SymInt.__round__ = _rounded  # type: ignore[method-assign]
    for kind in (torch.SymInt, torch.SymFloat):
        for name, is_reflected in (("__floordiv__", False), ("__rfloordiv__", True)):
            setattr(kind, name, _floor_division(getattr(kind, name), is_reflected))
    unique = aten.unique_consecutive.default
    op_implementations_dict[unique] = _with_axis_from_zero(op_implementations_dict[unique])


def _with_axis_from_zero(shape_function: Any) -> Any:
    """torch's gives a result too many axes if `dim` is negative."""

    def corrected(mode: Any, op: Any, x: torch.Tensor, *options: Any) -> Any:
        axis = [dim if dim is None else dim % max(x.ndim, 1) for dim in options[2:]]
        return shape_function(mode, op, x, *options[:2], *axis)

    return corrected


def _rounded(size: Any, ndigits: int | None = None) -> Any:
    if ndigits is None or ndigits >= 0:
        return size
    unit = 10**-ndigits
    # A tie goes to the even multiple.
    return (size + unit // 2 - 1 + size // unit % 2) // unit * unit


def _floor_division(method: Any, is_reflected: bool) -> Any:
    """torch floors the rounded quotient, which makes 3 // 0.1 30. Inexact cases get a guard."""

    def divide(number: Any, other: Any) -> Any:
        top, bottom = (other, number) if is_reflected else (number, other)
        is_number = isinstance(other, int | float | torch.SymInt | torch.SymFloat)
        is_power_of_two = isinstance(bottom, int | float) and math.frexp(bottom)[0] == 0.5
        if not is_number or is_power_of_two or (_is_whole(top) and _is_whole(bottom)):
            return method(number, other)
        return guard_scalar(top) // guard_scalar(bottom)

    return divide


def _is_whole(number: Any) -> bool:
    return number.is_integer() if type(number) is float else isinstance(number, int | torch.SymInt)
