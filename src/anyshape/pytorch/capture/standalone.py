"""Captures a whole call of a module as one ATen program, which needs no Python around it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._dynamo.source import DynamicScalarSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationNew
from torch.fx.experimental.sym_node import DynamicInt

from anyshape.errors import UnsupportedError
from anyshape.frontends.aten.program import VERSION, Program
from anyshape.pytorch.capture.dimensions import Dimensions
from anyshape.pytorch.capture.dynamo import traced
from anyshape.pytorch.capture.functional import (
    FunctionalGraph,
    compile_functional,
    without_functionalization,
)
from anyshape.pytorch.capture.graphs import GraphWriter, dtype_name
from anyshape.pytorch.capture.holders import Contents, contents_of, is_same, refill
from anyshape.pytorch.capture.layouts import hint
from anyshape.pytorch.capture.structure import Arguments, Parameters, leaves, replaced, tensors_in


@dataclass(frozen=True)
class Trace:
    program: Program
    ranks: list[tuple[int, Any]]  # and dtypes, of the outputs
    sizes: dict[str, list[Any]]  # of the caller's tensors, as the tracer has them
    changed: list[str]  # the module's attributes that the call changes, and the program does not
    has_effects: bool  # on any object that is no part of the arguments
    codes: list[CodeType]  # of all functions that were traced


def trace_call(
    module: torch.nn.Module,
    parameters: Parameters,
    example: Arguments,
    weights: dict[str, torch.Tensor],
    *,
    function: Callable[..., Any] | None = None,
    in_one_pass: bool = False,
) -> Trace:
    """Traces `module`, or a `function` of it, and adds to `weights`. All changes are put back.

    With `in_one_pass`, a graph that writes to nothing skips functionalization, which is faster.
    """
    given = {path: x for path, x in leaves(example) if isinstance(x, torch.Tensor | DynamicInt)}
    if len(set(map(id, given.values()))) < len(given):
        raise UnsupportedError("an object of the example holds one tensor twice")
    arguments, buffers = replaced(example, {}), dict(module.named_buffers(remove_duplicate=False))
    args, kwargs = parameters.unbind(arguments)
    attributes = [(part, dict(vars(part))) for part in module.modules()]
    with contextlib.closing(_Recorder(given, in_one_pass)) as recorder:
        with torch.no_grad(), recorder.undo:
            result = traced(function or module, recorder, free=set(map(id, given.values())))(
                *args, **kwargs
            )
            passed: set[int] = set()
            after = tensors_in(arguments, passed) | dict(
                module.named_buffers(remove_duplicate=False)
            )
            returned = list(leaves(result, "", passed))
            changed = [
                f"{type(part).__name__}.{name}"
                for part, before in attributes
                for name, value in vars(part).items()
                if value is not before.get(name) and isinstance(value, torch.Tensor | int | float)
            ]
            has_effects = any(
                id(holder) not in passed and not is_same(before, contents_of(holder))
                for holder, before in recorder.modified
            )
        assigned = {path: x for path, x in after.items() if x is not (given | buffers).get(path)}
        state = {name: x for name, x in buffers.items() if name in assigned}
        names = {id(x): name for name, x in (*module.named_parameters(), *buffers.items())}
        writer = _ProgramWriter(recorder, names, weights)
        program, ranks = writer.write(given | state, returned, assigned)
        sizes = {path: list(recorder.fake(x).shape) for path, x in tensors_in(example).items()}
        return Trace(program, ranks, sizes, changed, has_effects, recorder.codes)


def output_name(path: str) -> str:
    """A lone result is "output", and a tuple's are "output.0", ... Others go by their paths."""
    return f"output.{path}".rstrip(".") if path[:1] in "0123456789" else path


class _Number(int):
    """Stands for a number that the graph returns. Unlike a small int, it has an identity."""


class _Recorder:
    """A backend that keeps the graph. In place of running it, it returns stand-ins for its results.

    Where those end up tells what each result is to the caller.
    """

    def __init__(self, given: Mapping[str, Any], in_one_pass: bool) -> None:
        self._in_one_pass = in_one_pass
        self.results: dict[int, int] = {}  # their positions, by the identities of the stand-ins
        self.given, self.undo = given, contextlib.ExitStack()
        self.modified: list[tuple[Any, Contents]] = []

    def close(self) -> None:
        """Dynamo never frees a backend."""
        vars(self).clear()

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        output: Any = InstructionTranslator.current_tx().output
        effects, tracked = (
            output.side_effects,
            {each.source: each.fake for each in output.tracked_fakes},
        )
        for holder in effects.keepalive:
            variable = effects.id_to_variable.get(id(holder))
            is_old = variable is not None and not isinstance(
                variable.mutation_type, AttributeMutationNew
            )
            if is_old and effects.is_modified(variable):
                self.modified.append((holder, contents_of(holder)))
                self.undo.callback(refill, *self.modified[-1])
        self.codes = list(output.tracing_context.traced_code)
        self._fakes = {
            identity: tracked[sources[0]]
            for identity, sources in output.tracked_fakes_id_to_source.items()
            if sources and sources[0] in tracked
        }
        for source, fake in tracked.items():
            if isinstance(source, DynamicScalarSource):
                number = eval(source.base.name, {"L": output.local_scope, "G": output.global_scope})
                self._fakes[id(number)] = fake
        self.inputs = inputs
        if self._in_one_pass and (graph := without_functionalization(module)):
            self.graph = graph
        else:
            compile_functional(module, inputs, self._keep)
        if len(self.graph.arguments) != len(inputs):
            raise UnsupportedError("its tensors share memory, or are of a subclass")
        self._stand_ins = list(map(_stand_in, self.graph.results[len(self.graph.written) :]))
        self.results = {
            id(x): place for place, x in enumerate(self._stand_ins, len(self.graph.written))
        }
        return lambda *_: self._stand_ins

    def _keep(self, graph: FunctionalGraph) -> fx.GraphModule:
        self.graph = graph
        return graph.module

    def fake(self, x: Any) -> Any:
        """The tracer's tensor for `x`, or `x` itself if the module never looks at it."""
        return self._fakes.get(id(x), x)


def _stand_in(result: Any) -> Any:
    fake = result.meta["val"] if isinstance(result, fx.Node) else result
    if isinstance(fake, torch.Tensor):
        sizes = [hint(size) or 0 for size in fake.shape]
        return torch.zeros((), dtype=fake.dtype).expand(sizes)
    return _Number()


class _ProgramWriter:
    def __init__(
        self, recorder: _Recorder, names: Mapping[int, str], weights: dict[str, torch.Tensor]
    ) -> None:
        self._recorder, self._names, self._weights = recorder, names, weights
        self._graph = graph = recorder.graph
        self._writer, self._dimensions = GraphWriter(graph.module, weights), Dimensions()
        self._nodes = {
            id(x): node for x, node in zip(recorder.inputs, graph.arguments, strict=True)
        }

    def write(
        self,
        inputs: dict[str, Any],
        returned: Sequence[tuple[str, Any]],
        assigned: Mapping[str, Any],
    ) -> tuple[Program, list[tuple[int, Any]]]:
        graph, recorder, writer = self._graph, self._recorder, self._writer
        results, paths = graph.results, {id(x): path for path, x in inputs.items()}
        updates = {}
        for place, update in zip(graph.written, results, strict=False):
            x = recorder.inputs[place]
            path = paths.get(id(x)) or self._names.get(id(x)) or f"state.{place}"
            inputs[path], updates[path] = x, update
        self._write_arguments(inputs)
        writer.write_calls()
        current = self._nodes | {id(inputs[path]): update for path, update in updates.items()}
        current |= {identity: results[place] for identity, place in recorder.results.items()}
        outputs: dict[str, Any] = {}
        for path, x in returned:
            name = output_name(path)
            if isinstance(x, np.ndarray):
                raise UnsupportedError(f"its result '{name}' is a NumPy array")
            if isinstance(x, torch.Tensor | _Number | DynamicInt):
                outputs[name] = current.get(id(x)) or self._constant(x)
        updates |= {path: current.get(id(x)) or self._constant(x) for path, x in assigned.items()}
        outputs |= {f"updated.{path}": update for path, update in updates.items()}
        writer.graph["results"] = writer.encode(list(outputs.values()))
        values = (x.meta["val"] if isinstance(x, fx.Node) else x for x in outputs.values())
        ranks = [(x.ndim, x.dtype) if torch.is_tensor(x) else (0, type(x)) for x in values]
        program = Program(
            version=VERSION,
            inputs=self._dimensions.inputs,
            guards=self._dimensions.guards(),
            graph=writer.graph,
            outputs=list(outputs),
        )
        return program, ranks

    def _write_arguments(self, inputs: Mapping[str, torch.Tensor]) -> None:
        writer, arguments = self._writer, self._graph.arguments
        for path, x in inputs.items():
            if id(x) not in self._nodes:
                self._nodes[id(x)] = self._placeholder(self._recorder.fake(x))
            fake = self._recorder.fake(x)
            self._dimensions.declare(path, fake, is_free=fake is x and path in self._recorder.given)
            writer.parameter(self._nodes[id(x)], is_number=not torch.is_tensor(x))
        declared = set(map(id, inputs.values()))
        for node, x in zip(arguments, self._recorder.inputs, strict=True):
            if not torch.is_tensor(x):
                writer.alias(node, writer.size(node.meta["val"]))
            elif id(x) not in declared:
                writer.weight(node, self._name_of(x), x)

    def _placeholder(self, fake: torch.Tensor) -> fx.Node:
        node = fx.Graph().placeholder(f"unused{len(self._nodes)}")
        node.meta["val"] = fake
        return node

    def _constant(self, x: Any) -> fx.Node:
        """A tensor of the module that is returned as it is."""
        name, node = self._name_of(x), self._placeholder(x)
        self._weights[name] = x
        self._writer.alias(node, self._writer.add("weight", [name], [dtype_name(x, name)], name))
        return node

    def _name_of(self, x: torch.Tensor) -> str:
        return self._names.get(id(x), f"constant.{len(self._weights)}")
