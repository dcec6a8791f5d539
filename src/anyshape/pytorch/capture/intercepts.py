"""Patches torch's tracer where it would specialize a size, miss a branch or a tensor, or fail."""

from __future__ import annotations

import builtins
import contextlib
import functools
import operator
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from anyshape.errors import UnsupportedError
from anyshape.graph import Array
from anyshape.pytorch.capture.graphs import STAND_INS, is_users

Namespace = dict[str, Any]

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_UFUNCS = ("sqrt", "cbrt", "exp", "log", "log2", "log10", "sin", "cos", "rint")
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


class Calls(TorchFunctionMode):
    """Sees each call of a torch function."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: dict[int, torch.Tensor] = {}
        self._arrays: dict[int, Array] = {}

    def tensors_read(self) -> list[torch.Tensor]:
        """Returns the real tensors and arrays that were read.

        The tracer takes numbers out of them at once, and the graph shows no sign of it.
        """
        arrays = [x.reshape(-1).view(np.uint8) for x in self._arrays.values() if x.dtype != object]
        return [*self._tensors.values(), *map(torch.from_numpy, arrays)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        for x in () if torch.compiler.is_dynamo_compiling() else args:  # as inside torch.cond
            if _is_real(x):
                self._tensors[id(x)] = x
            elif type(x) is np.ndarray and x.flags.writeable and x.flags.c_contiguous:
                self._arrays[id(x)] = x
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            func = torch.Tensor.detach
        elif func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise UnsupportedError("forward assigns to the .data of a tensor: use copy_()")
        elif name in _RECURRENT and func is getattr(torch, name) and isinstance(args[3], bool):
            # torch finds the shapes of an RNN's results by unrolling it, which fixes the length.
            _define_stand_ins()
            func = getattr(getattr(torch.ops, STAND_INS), name).input
        return func(*args, **(kwargs or {}))


def _is_real(x: Any) -> bool:
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided:
        return False
    try:
        return bool(x.data_ptr())
    except RuntimeError:  # it is one of the tracer's wrappers
        return False


@functools.cache
def _define_stand_ins() -> Any:
    def results(x: torch.Tensor, initial: Any, *options: Any) -> tuple[torch.Tensor, ...]:
        states = list(initial) if isinstance(initial, list | tuple) else [initial]
        width = states[0].shape[-1] * (2 if options[-2] else 1)
        return x.new_empty(*x.shape[:2], width), *(s.new_empty(s.shape) for s in states)

    library: Any = torch.library.Library(STAND_INS, "FRAGMENT")  # type: ignore[no-untyped-call]
    for name in _RECURRENT:
        library.define(str(getattr(torch.ops.aten, name).input._schema).removeprefix("aten::"))
        library.impl(f"{name}.input", results, "Meta")
    return library


class Comparison(NamedTuple):
    """A comparison of a size with a number, in the form that held during the trace."""

    size: Any  # a sympy expression
    relation: str
    number: int


@contextlib.contextmanager
def comparisons_noted(noted: list[Comparison]) -> Iterator[None]:
    """Records the comparisons of sizes in the user's code.

    The tracer decides `if batch == 1` by its 0/1 specialization, and leaves no guard for it.
    """

    def noting(name: str, method: Any) -> Any:
        def compare(size: torch.SymInt, other: Any) -> Any:
            frame: Any = sys._getframe(1)
            if frame.f_code is torch.SymInt.__bool__.__code__:
                frame = frame.f_back
            is_asked = type(other) is int and is_users(frame.f_code.co_filename)
            if is_asked and (traced := size.node.hint) is not None:
                holds, relation = getattr(operator, name)(traced, other), _RELATIONS[name]
                relation = relation if holds else _OPPOSITES[relation]
                noted.append(Comparison(size.node.expr, relation, other))
            return method(size, other)

        return compare

    methods = {name: getattr(torch.SymInt, f"__{name}__") for name in _RELATIONS}
    try:
        for name, method in methods.items():
            setattr(torch.SymInt, f"__{name}__", noting(name, method))
        yield
    finally:
        for name, method in methods.items():
            setattr(torch.SymInt, f"__{name}__", method)


@contextlib.contextmanager
def numpy_on_sizes() -> Iterator[None]:
    """`np.sqrt(size)` looks for a method of that name. These fix the size, as `int()` does."""

    def method(function: Any, plain: type) -> Any:
        return lambda number: function(plain(number))

    kinds = {torch.SymInt: int, torch.SymFloat: float}
    added = [(kind, name) for kind in kinds for name in _UFUNCS if not hasattr(kind, name)]
    try:
        for kind, name in added:
            setattr(kind, name, method(getattr(np, name), kinds[kind]))
        yield
    finally:
        for kind, name in added:
            delattr(kind, name)


class _Converter(type):
    """The type of a stand-in for `int` or `float`, which cannot return a symbolic number."""

    def __call__(cls, *arguments: Any, **named: Any) -> Any:
        (kind,) = cls.__bases__
        if len(arguments) == 1 and torch.is_tensor(arguments[0]):
            wide = torch.int64 if kind is int else torch.float64
            return arguments[0].to(wide).item()
        return kind(*arguments, **named)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__bases__)


def converting_namespace(error: BaseException) -> Namespace | None:
    """The globals of the user's function that failed, if it calls `int` or `float`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frame = next((f for f in reversed(frames) if is_users(f.f_code.co_filename)), None)
    converts = frame and not {"int", "float"}.isdisjoint(frame.f_code.co_names)
    return frame.f_globals if frame and converts else None


@contextlib.contextmanager
def symbolic_conversions(namespaces: Sequence[Namespace]) -> Iterator[None]:
    """In these namespaces, `int(tensor)` and `float(tensor)` mean what `.item()` does."""
    added = [
        (space, name) for space in namespaces for name in ("int", "float") if name not in space
    ]
    try:
        for space, name in added:
            space[name] = _Converter(name, (getattr(builtins, name),), {})
        yield
    finally:
        for space, name in added:
            del space[name]
