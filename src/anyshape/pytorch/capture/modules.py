"""Traces an `nn.Module` with `torch.export`, with every size dynamic."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import Dim

from anyshape.errors import ModelError
from anyshape.pytorch.capture import effects, intercepts
from anyshape.pytorch.capture.calling import Example, ModuleCaller
from anyshape.pytorch.capture.graphs import WRAPPED
from anyshape.pytorch.capture.structure import Convention, build_arguments, observe
from anyshape.pytorch.capture.tracer import depends_on_data, explaining, tracer
from anyshape.pytorch.capture.traces import Trace, capture


def trace_module(caller: ModuleCaller, example: Example, leaves: Sequence[Any]) -> Trace:
    namespaces: list[intercepts.Namespace] = []
    # Outside that mode, torch cannot make stand-ins for parameters that were made in it.
    is_inference = any(p.is_inference() for p in caller.module.parameters())
    with tracer(type(caller.module).__name__), torch.inference_mode(is_inference), torch.no_grad():
        while True:
            try:
                with intercepts.symbolic_conversions(namespaces):
                    trace = _Tracing(caller, example).trace(leaves)
            except ModelError as error:
                cause = error.__cause__
                space = cause and depends_on_data(cause) and intercepts.converting_namespace(cause)
                if not space or any(space is other for other in namespaces):
                    raise
                namespaces.append(space)
            else:
                has_integers = not all(map(torch.is_tensor, leaves))
                return dataclasses.replace(trace, has_stand_ins=has_integers or bool(namespaces))


class _Flat(torch.nn.Module):
    """Takes and returns only leaves, so that torch need not know the types around them."""

    def __init__(self, module: torch.nn.Module, run: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__()
        self.add_module(WRAPPED, module)
        self.run = run

    def forward(self, *leaves: Any) -> Any:
        return self.run(leaves)


class _Tracing:
    def __init__(self, caller: ModuleCaller, example: Example) -> None:
        self._caller, self._example, self._calls = caller, example, intercepts.Calls()
        self._comparisons: list[intercepts.Comparison] = []

    def trace(self, leaves: Sequence[Any]) -> Trace:
        module = self._caller.module
        free = tuple(
            {axis: Dim.AUTO for axis, size in enumerate(x.shape) if size > 1}
            if torch.is_tensor(x)
            else Dim.AUTO
            for x in leaves
        )
        with effects.attributes_restored(module):  # torch leaves copies of lists and dicts behind
            exported = torch.export.export(
                _Flat(module, self._run),
                tuple(leaves),
                dynamic_shapes=(free,) if free else None,
                strict=False,
            )
        trace = capture(exported, self._convention, self._comparisons)
        return dataclasses.replace(trace, read=self._calls.tensors_read())

    def _run(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        module, trees = self._caller.module, self._example.trees
        arguments, holders = build_arguments(trees, leaves)
        with (
            explaining(type(module).__name__),  # here, or torch would print the graph so far
            effects.attributes_restored(module, warns=True),
            effects.assignments_as_writes(module),
            effects.refusing_new_shapes(leaves, self._example.paths),
            intercepts.comparisons_noted(self._comparisons),
            intercepts.numpy_on_sizes(),
            self._calls,
        ):
            outcome, describer = observe(lambda: self._caller(arguments), holders, _is_symbolic)
            # A result may be a view of a buffer that is about to be written. A clone is no kernel.
            results = {id(x): x for x in leaves}
            for x in describer.leaves:
                if id(x) not in results:
                    results[id(x)] = x.clone() if torch.is_tensor(x) else x
        self._convention = Convention(trees, self._example.paths, outcome, describer.paths)
        return tuple(results[id(x)] for x in describer.leaves)


def _is_symbolic(_: str, value: Any) -> bool:
    is_number = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_number and bool(value.node.expr.free_symbols)
