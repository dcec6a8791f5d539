"""Calls an operator of `torch.ops` on NumPy arrays. torch is imported only for such a call."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from anyshape.errors import InputError, UnsupportedError
from anyshape.graph import Array
from anyshape.runtime.dtypes import numpy_dtype

# These have no effect that their schemas tell of, but read files or other processes.
_REFUSED = ("aten::from_file", "debugprims::", "_c10d_functional", "c10d")
# These ask about a tensor's memory, and a fallback gets only a copy.
_QUERIES = frozenset(
    f"aten::{name}"
    for name in "is_set_to is_pinned sym_stride sym_storage_offset sym_is_contiguous stride "
    "storage_offset is_contiguous _reshape_alias _reshape_alias_copy as_strided as_strided_copy "
    "as_strided_scatter set resize resize_as".split()
)
_BY_NAME = ("ScalarType", "Layout", "MemoryFormat")


class Operand(NamedTuple):
    """Stands for one of the arrays that each call is given."""

    place: int
    kind: Literal["tensor", "complex", "number"]


def is_callable(operator: Any) -> bool:
    """Whether it is an operator of torch's dispatcher that only computes results.

    That leaves out TorchScript's built-in functions, which `torch.ops` lists as well.
    """
    name = operator._schema.name
    is_refused = name.startswith(_REFUSED) or name in _QUERIES or operator._schema.is_mutable
    return not is_refused and _torch()._C._dispatch_has_kernel(operator._name)


class TorchCall:
    """`orders` gives the memory order of arguments, and `read` the results to return."""

    def __init__(
        self,
        name: str,
        arguments: Mapping[str, Any],
        orders: Mapping[str, Sequence[int]],
        read: Sequence[int],
        origin: str,
    ) -> None:
        self._operator = _find_operator(name, origin)
        self._arguments, self._orders, self._read, self._origin = arguments, orders, read, origin
        self._types = {a.name: str(a.real_type) for a in self._operator._schema.arguments}
        self.short_name = name.removeprefix("aten::").removeprefix("prims::").partition(".")[0]

    def __call__(self, *arrays: Array) -> list[Array]:
        torch = _torch()
        named = {name: self._argument(name, x, arrays) for name, x in self._arguments.items()}
        try:
            # The graph has the casts of any autocast already.
            with torch.no_grad(), torch._C._DisableAutocast():
                results = self._operator(**named)
        except torch.linalg.LinAlgError as error:
            raise _linear_algebra_error()(f"{self._origin}: {error}") from error
        except Exception as error:  # a custom operator may raise anything
            raise InputError(f"{self._origin}: {error}") from error
        flat = torch.utils._pytree.tree_leaves(results)
        return [_as_array(flat[place]) for place in self._read]

    def _argument(self, name: str, given: Any, arrays: Sequence[Array]) -> Any:
        torch, kind = _torch(), self._types[name]
        match given:
            case list():
                return [self._argument(name, entry, arrays) for entry in given]
            case Operand(place, "number"):
                number = arrays[place].item()
                return bool(number) if "bool" in kind else number
            case Operand(place, form):
                x = _as_tensor(arrays[place])
                x = torch.view_as_complex(x) if form == "complex" else x
                if order := self._orders.get(name):
                    return x.permute(order).contiguous().movedim(sorted(order), order)
                return x
            case str() if "Device" in kind:
                return torch.device("cpu")
            case str() if any(enumeration in kind for enumeration in _BY_NAME):
                return getattr(torch, given)
        return given


@functools.cache
def _torch() -> Any:
    return importlib.import_module("torch")


@functools.cache
def _linear_algebra_error() -> type[InputError]:
    """Code that retries on a singular matrix catches torch's class."""
    return type("LinAlgError", (InputError, _torch().linalg.LinAlgError), {})


def _find_operator(name: str, origin: str) -> Any:
    """`name` may come from a file, so it is only ever looked up among registered operators."""
    try:
        torch = _torch()
    except ImportError:
        raise UnsupportedError(
            f"{origin}: {name} runs in PyTorch, which is not installed"
        ) from None
    qualified, _, overload = name.partition(".")
    try:
        torch._C._get_schema(qualified, overload)
    except RuntimeError:
        raise UnsupportedError(
            f"{origin}: PyTorch has no operator {name}; first import the package that defines it"
        ) from None
    found = functools.reduce(getattr, [*qualified.split("::"), overload or "default"], torch.ops)
    if not isinstance(found, torch._ops.OpOverload) or not is_callable(found):
        raise UnsupportedError(f"{origin}: {name} cannot run as a fallback")
    return found


def _as_tensor(array: Array) -> Any:
    torch = _torch()
    if array.size == 0:  # NumPy gives it strides of 0, which some operators refuse
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def _as_array(result: Any) -> Array:
    torch = _torch()
    if not isinstance(result, torch.Tensor):
        return np.asarray(result)
    x = result.detach().resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    bits: Array = x.view(getattr(torch, f"int{8 * x.itemsize}")).numpy()
    return bits.view(numpy_dtype(x.dtype))
