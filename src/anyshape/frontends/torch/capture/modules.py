"""Traces an `nn.Module` with every size free."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import torch
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from anyshape.errors import Error, ModelError
from anyshape.frontends.torch.capture.graphs import STAND_INS, WRAPPED, user_line
from anyshape.frontends.torch.capture.structure import Describer, Tree, observe
from anyshape.frontends.torch.capture.traces import (
    Arguments,
    Convention,
    Trace,
    build_arguments,
    capture,
)

# torch's tracer keeps its state in globals.
_tracing = threading.RLock()
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_STAND_IN_SIZES = (3, 5, 7, 11, 13, 17, 19, 23)


class ModuleCaller:
    """Knows a call's arguments by name, so that it does not matter how they were passed."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        try:
            declared = list(inspect.signature(module.forward).parameters.values())
        except ValueError:
            declared = []
        self.names = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.rest = next((p.name for p in declared if p.kind == p.VAR_POSITIONAL), "args")

    def __call__(self, arguments: Arguments, state: dict[str, torch.Tensor] | None = None) -> Any:
        """`state` stands in for the buffers of those names, and gets what is assigned to them."""
        named, positional = dict(arguments), list[Any]()
        while (name := name_at(self.names, self.rest, len(positional))) in named:
            positional.append(named.pop(name))
        if state:
            return torch.func.functional_call(self.module, state, tuple(positional), named)
        return self.module(*positional, **named)


def name_at(names: Sequence[str], rest: str, place: int) -> str:
    return names[place] if place < len(names) else f"{rest}_{place - len(names)}"


class Example:
    """Arguments taken apart. `varying` are the paths of the integers that are not constants."""

    def __init__(self, arguments: Arguments, varying: Set[str] = frozenset()) -> None:
        self.integers: dict[str, int] = {}

        def varies(path: str, value: Any) -> bool:
            if type(value) is int:
                self.integers[path] = value
            return type(value) is int and value > 1 and path in varying

        describer = Describer(varies)
        self.trees = {name: describer.describe(value, name) for name, value in arguments.items()}
        self.leaves, self.paths = describer.leaves, describer.paths

    def blanks(self, enlarges: bool) -> Iterator[list[Any]]:
        """Leaves to trace with, from the most general to the example's own sizes.

        The tracer fixes every size of 0 or 1, so those are first tried larger: all of them, and
        then only the leading ones, which are nearly always a batch.
        """
        taken = {size for x in self.leaves if torch.is_tensor(x) for size in x.shape}
        leading, inner, *_ = [size for size in _STAND_IN_SIZES if size not in taken] + [29, 31]

        def shapes(axes: float) -> list[Any]:
            return [
                [
                    (inner if a else leading) if n < 2 and a < axes else n
                    for a, n in enumerate(x.shape)
                ]
                if torch.is_tensor(x)
                else None
                for x in self.leaves
            ]

        tried: list[Any] = []
        for axes in (float("inf"), 1, 0) if enlarges else (0,):
            if (chosen := shapes(axes)) not in tried:
                tried.append(chosen)
                yield [
                    x if shape is None else torch.zeros(shape, dtype=x.dtype, device=x.device)
                    for x, shape in zip(self.leaves, chosen, strict=True)
                ]


class _Flat(torch.nn.Module):
    """Takes and returns only leaves, so that torch need not know the types around them."""

    def __init__(
        self, caller: ModuleCaller, trees: dict[str, Tree], note: Callable[..., None]
    ) -> None:
        super().__init__()
        self.add_module(WRAPPED, caller.module)
        self.run = functools.partial(_run_flat, caller, trees, note)

    def forward(self, *leaves: Any) -> Any:
        return self.run(leaves)


def _run_flat(
    caller: ModuleCaller, trees: dict[str, Tree], note: Callable[..., None], leaves: Sequence[Any]
) -> tuple[Any, ...]:
    arguments, holders = build_arguments(trees, leaves)
    with _KeepingLoops(), _assignments_as_writes(caller.module):
        outcome, describer = observe(lambda: caller(arguments), holders, _is_symbolic)
        # A result may be a view of a buffer that is about to be written. A clone costs no kernel.
        results = [x.clone() if torch.is_tensor(x) else x for x in describer.leaves]
    note(outcome, describer.paths)
    return tuple(results)


@contextlib.contextmanager
def _assignments_as_writes(module: torch.nn.Module) -> Iterator[None]:
    """torch would forget `self.count = self.count + 1` in any module but the outermost."""
    before = [(part._buffers, dict(part._buffers)) for part in module.modules()]
    yield
    writes = []
    for table, entries in before:
        for name, old in entries.items():
            if (new := table.get(name)) is old:
                continue
            if old is not None and new is not None and _has_type_of(new, old):
                writes.append((old, new.clone()))
            else:
                warnings.warn(
                    f"the module gives its buffer {name!r} another shape or dtype, "
                    "which a compiled model does not keep from one call to the next",
                    stacklevel=1,
                )
            table[name] = old
    for old, new in writes:
        old.copy_(new)


def _has_type_of(x: torch.Tensor, other: torch.Tensor) -> bool:
    return x.dtype == other.dtype and statically_known_true(sym_eq(x.shape, other.shape))


def _is_symbolic(_: str, value: Any) -> bool:
    is_number = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_number and bool(value.node.expr.free_symbols)


def trace_module(caller: ModuleCaller, example: Example, leaves: Sequence[Any]) -> Trace:
    seen: list[Any] = []
    flat = _Flat(caller, example.trees, lambda *found: seen.extend(found))
    free = tuple(
        {axis: Dim.AUTO for axis, size in enumerate(x.shape) if size > 1}
        if torch.is_tensor(x)
        else Dim.AUTO
        for x in leaves
    )
    with tracer(type(caller.module).__name__):
        exported = torch.export.export(
            flat, tuple(leaves), dynamic_shapes=(free,) if free else None, strict=False
        )
        return capture(exported, Convention(example.trees, example.paths, *seen[-2:]))


@contextlib.contextmanager
def plain_inference() -> Iterator[None]:
    """A trace serves later calls, so it must not depend on the modes around this one."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        plain_gpu_operators(),
    ):
        yield


@contextlib.contextmanager
def plain_gpu_operators() -> Iterator[None]:
    """On a GPU torch picks among fused kernels by the sizes, and a trace would keep the choice."""
    with contextlib.ExitStack() as modes:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            modes.enter_context(sdpa_kernel(SDPBackend.MATH))
            modes.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


@contextlib.contextmanager
def tracer(subject: str) -> Iterator[None]:
    """Whatever torch or the traced code raises becomes a `ModelError`, and is not also logged."""
    logs = [
        logging.getLogger(f"torch.{name}")
        for name in ("_subclasses.fake_tensor", "_export.non_strict_utils")
    ]

    def hide(_: logging.LogRecord) -> bool:
        return False

    with _tracing, plain_inference(), warnings.catch_warnings():
        # Both are about torch's use of itself.
        warnings.filterwarnings("ignore", r".*(LeafSpec|_flat_weights\[0\])")
        for log in logs:
            log.addFilter(hide)
        try:
            yield
        except Error:
            raise
        except Exception as error:
            place = user_line("".join(traceback.format_tb(error.__traceback__)))
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            if "DataDependent" in type(error).__name__:
                cause = (
                    "Python code depends on the contents of a tensor; "
                    "use torch.cond for a branch, and .item() in place of int()"
                )
            raise ModelError(f"{subject} cannot be traced{place}: {cause}") from error
        finally:
            for log in logs:
                log.removeFilter(hide)


class _KeepingLoops(TorchFunctionMode):
    """torch finds the shapes of an RNN's results by unrolling it, which fixes the length."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (
            name in _RECURRENT
            and func is getattr(torch, name)
            and isinstance(args[-1], bool)
            and isinstance(args[3], bool)
        ):
            _define_stand_ins()
            func = getattr(getattr(torch.ops, STAND_INS), name).input
        return func(*args, **(kwargs or {}))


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
