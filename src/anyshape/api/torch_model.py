"""A compiled `nn.Module` or `ExportedProgram`: it finds or traces the program for each call."""

from __future__ import annotations

import dataclasses
import os
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from anyshape.api.model import Model, Stats
from anyshape.api.torch_program import TracedProgram
from anyshape.api.variants import TensorInfo
from anyshape.compiler import without_collections
from anyshape.errors import InputError, ModelError, UnsupportedError
from anyshape.frontends.source import ShapesOption
from anyshape.frontends.torch.capture.modules import (
    Example,
    ModuleCaller,
    name_at,
    trace_module,
    tracer,
)
from anyshape.frontends.torch.capture.structure import MismatchError
from anyshape.frontends.torch.capture.traces import (
    Arguments,
    Trace,
    build_arguments,
    capture,
    parameters_of,
)
from anyshape.frontends.torch.capture.watch import EntryWatch, WeightWatch, watch_module

# Each holds a copy of the weights. Beyond this many, the oldest but the first is dropped.
_MOST_TRACES = 16
_MANY_TRACES = 6
_INDEX_CHECK = re.compile(r"u\d+ >= 0")  # on the contents of a tensor, not on a size


def compile_torch(
    source: torch.nn.Module | ExportedProgram | str | os.PathLike[str],
    example_inputs: Any,
    target: str,
    threads: int,
    shapes: ShapesOption | None,
    strict: bool,
) -> Model:
    """`strict` changes nothing: the axes of one name in a trace are always required to agree."""
    if isinstance(source, str | os.PathLike):
        try:
            source = torch.export.load(source)
        except Exception as error:  # torch raises many kinds for a damaged file
            raise ModelError(
                f"'{source}' cannot be read as an exported program: {error}"
            ) from error
    if isinstance(source, torch.nn.Module) and example_inputs is None:
        raise ModelError("a module needs example_inputs: a tensor, a tuple, or a dict by name")
    return TorchModel(source, example_inputs, target, threads, shapes)


class TorchModel(Model):
    """Call it as its module is called. Each of its traces has a plain `Model` of its own."""

    def __init__(
        self,
        source: torch.nn.Module | ExportedProgram,
        example: Any,
        target: str,
        threads: int,
        shapes: ShapesOption | None,
    ) -> None:
        self._origin, self._settings, self._shapes = source, (target, threads), shapes
        self._caller = ModuleCaller(source) if isinstance(source, torch.nn.Module) else None
        if isinstance(source, ExportedProgram):
            self._parameters, self._rest = parameters_of(source), "args"
        elif self._caller:
            self._parameters, self._rest = self._caller.names, self._caller.rest
        self._traced: list[TracedProgram] = []
        self._retired: list[TracedProgram] = []  # stale, but their code and weights may serve again
        self._integers: dict[str, int] = {}
        self._varying: set[str] = set()
        self._models_made = 0
        self._lock = threading.RLock()
        arguments: Arguments = {}
        if self._caller:
            listed = example if isinstance(example, tuple | list) else [example]
            arguments = dict(example) if isinstance(example, Mapping) else self._bind(listed, {})
        self._main = self._trace(arguments, enlarges=True)
        self._example_leaves = Example(arguments).leaves
        trees = self._main.trace.convention.arguments
        kind = getattr(trees.get(name_at(self._parameters, self._rest, 0)), "kind", None)
        self._takes_dict = isinstance(kind, type) and issubclass(kind, Mapping)
        self._watch()

    def __getattr__(self, name: str) -> Any:
        """What the package's tools ask of a model, they get from the first trace's."""
        if name.startswith("__") or "_main" not in vars(self):
            raise AttributeError(name)
        return getattr(self._main.model, name)

    @property
    def inputs(self) -> list[TensorInfo]:
        return self._main.model.inputs

    @property
    def outputs(self) -> list[TensorInfo]:
        return self._main.model.outputs

    @property
    def constraints(self) -> list[str]:
        listed = self._main.model.constraints
        return [text for text in listed if not _INDEX_CHECK.fullmatch(text)]

    @property
    def stats(self) -> Stats:
        models = {id(p.model): p.model for p in (self._main, *self._traced)}.values()
        each = [model.stats for model in models]
        return dataclasses.replace(
            each[0],
            compilations=sum(stats.compilations - 1 for stats in each) + self._models_made,
            fallbacks=list(dict.fromkeys(name for stats in each for name in stats.fallbacks)),
            arena_bytes=max(stats.arena_bytes for stats in each),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """The trace of the example inputs, with the weights as they are now."""
        with self._lock:
            self._forget_what_is_stale()
            if self._main not in self._traced:
                trees = self._main.trace.convention.arguments
                arguments = build_arguments(trees, self._example_leaves)[0] if self._caller else {}
                self._main = self._trace(arguments, enlarges=True)
                self._example_leaves = Example(arguments, self._varying).leaves
            guards = self._main.habits_that_matter(self._example_leaves)
            self._watch()
            (self._compile(self._main.trace, guards) if guards else self._main.model).save(path)

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        if len(given) == 1 and not named and isinstance(given[0], Mapping) and not self._takes_dict:
            arguments = dict(given[0])
        else:
            arguments = self._bind(given, named) if given else named
        if not (self._entries.has_changed() or self._weights.has_changed()):
            for program in self._traced:
                try:
                    leaves, holders = program.trace.convention.flatten(arguments)
                except MismatchError:
                    continue
                if program.has_accepted(leaves):
                    return program.run(leaves, holders)
        with self._lock:
            program = self._program_for(arguments)
        return program.run(*program.trace.convention.flatten(arguments))

    def _bind(self, given: Sequence[Any], named: Arguments) -> Arguments:
        arguments = {name_at(self._parameters, self._rest, i): x for i, x in enumerate(given)}
        if twice := [name for name in named if name in arguments]:
            raise InputError(f"input {twice[0]!r} is given both by position and by name")
        return arguments | named

    def _program_for(self, arguments: Arguments) -> TracedProgram:
        self._forget_what_is_stale()
        if not self._traced and not self._caller:
            self._main = self._trace(arguments, enlarges=False)
            self._watch()
        reasons, is_refuted = [], False
        for program in self._traced:
            try:
                if program.accept(program.trace.convention.flatten(arguments)[0]):
                    break
                is_refuted = True
            except MismatchError as error:
                reasons.append(str(error))
        else:
            if not self._caller:
                raise InputError(reasons[0])
            try:
                program = self._trace(arguments, enlarges=not is_refuted)
            except UnsupportedError:
                raise
            except ModelError as error:
                raise InputError("; ".join([*reasons[:1], str(error)])) from error
            finally:
                self._watch()
            trees = program.trace.convention.arguments
            if self._main not in self._traced and trees == self._main.trace.convention.arguments:
                self._main, self._example_leaves = program, Example(arguments, self._varying).leaves
            if len(self._traced) == _MANY_TRACES:
                warnings.warn(
                    f"the module has been traced {_MANY_TRACES} times, this time because "
                    f"{reasons[-1] if reasons else 'a size is 0 or 1'}. Each trace is compiled; "
                    "int(), len() and range() of a size need one for every value",
                    stacklevel=3,
                )
        if self._entries.has_changed():  # by the comparison with the module
            self._watch()
        return program

    @without_collections()
    def _trace(self, arguments: Arguments, enlarges: bool) -> TracedProgram:
        if self._caller is None:
            assert isinstance(self._origin, ExportedProgram)
            with tracer("the exported program"):
                trace = capture(self._origin)
            return self._keep(self._program_of(trace))
        integers = Example(arguments).integers
        self._varying.update(p for p, n in integers.items() if self._integers.setdefault(p, n) != n)
        example = Example(arguments, self._varying)
        *larger, own = example.blanks(enlarges)
        for blanks in larger:
            try:
                trace = trace_module(self._caller, example, blanks)
                trace.sizes_of(example.leaves)
                program = self._program_of(trace)
                if program.accept(example.leaves):
                    return self._keep(program)
            except InputError:  # an example's values need not be valid: a real call will compare
                return self._keep(program)
            except (ModelError, MismatchError):
                continue  # some size of 0 or 1 is meant as it is
        return self._keep(self._program_of(trace_module(self._caller, example, own)))

    def _program_of(self, trace: Trace) -> TracedProgram:
        for other in (*self._traced, *self._retired):
            weights = [list(map(id, t.weights.values())) for t in (trace, other.trace)]
            if trace.program == other.trace.program and weights[0] == weights[1]:
                return TracedProgram(trace, other.model, self._caller)
        model = self._compile(trace)
        self._models_made += 1
        return TracedProgram(trace, model, self._caller)

    def _compile(self, trace: Trace, more_guards: Sequence[str] = ()) -> Model:
        shapes = self._shapes
        if shapes and self._models_made:  # a later trace may have other inputs
            ranks = {entry["name"]: len(entry["shape"]) for entry in trace.program["inputs"]}
            shapes = {
                name: sizes for name, sizes in shapes.items() if ranks.get(name) == len(sizes)
            }
        return Model(trace.source(more_guards), *self._settings, shapes, strict=True)

    def _keep(self, program: TracedProgram) -> TracedProgram:
        first, rest = self._traced[:1], self._traced[1:]
        self._traced, self._retired = [*first, *rest[2 - _MOST_TRACES :], program], []
        return program

    def _forget_what_is_stale(self) -> None:
        if self._weights.has_changed():
            self._traced, self._retired = [], []
        elif self._entries.has_changed():
            self._traced, self._retired = [], [*self._retired, *self._traced]

    def _watch(self) -> None:
        """From here on, a change to the module or to a weight ends every trace."""
        if isinstance(self._origin, ExportedProgram):
            entries = EntryWatch([self._origin.state_dict, self._origin.constants])
        else:
            entries = watch_module(self._origin)
        traces = [program.trace for program in (*self._traced, *self._retired)]
        self._weights = WeightWatch(x for trace in traces for x in trace.weights.values())
        self._entries = entries
