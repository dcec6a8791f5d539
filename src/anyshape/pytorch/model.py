"""A compiled `nn.Module` or `ExportedProgram`: it finds or traces the program for each call."""

from __future__ import annotations

import dataclasses
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from anyshape.api.model import Model, Stats
from anyshape.api.variants import TensorInfo
from anyshape.compiler import without_collections
from anyshape.errors import InputError, ModelError, UnsupportedError
from anyshape.frontends.source import ShapesOption
from anyshape.pytorch.capture.calling import Example, ModuleCaller, name_at
from anyshape.pytorch.capture.exported import parameters_of, read_exported, trace_of
from anyshape.pytorch.capture.modules import trace_module
from anyshape.pytorch.capture.structure import (
    Arguments,
    MismatchError,
    build_arguments,
    modules_in,
)
from anyshape.pytorch.capture.traces import Trace
from anyshape.pytorch.coverage import Coverage
from anyshape.pytorch.program import TracedProgram
from anyshape.pytorch.watch.attributes import EntryWatch, watch_modules
from anyshape.pytorch.watch.weights import WeightWatch
from anyshape.runtime.system import forks

# Each trace holds a copy of the weights. Beyond this many, the oldest but the first is dropped.
_MOST_TRACES = 16
_MANY_TRACES = 6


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
        source = read_exported(source)
    if isinstance(source, torch.nn.Module) and example_inputs is None:
        raise ModelError("a module needs example_inputs: a tensor, a tuple, or a dict by name")
    return TorchModel(source, example_inputs, target, threads, shapes)


def _is_mapping(value: Any) -> bool:
    """Asking an abstract class is slow, and nearly always it is a tensor."""
    return type(value) is not torch.Tensor and isinstance(value, Mapping)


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
        self._traced: list[Coverage] = []
        self._retired: list[TracedProgram] = []  # stale, but their code and weights may serve again
        self._integers: dict[str, int] = {}
        self._varying: set[str] = set()
        self._pinned: set[str] = set()  # integers that the module can tell from symbolic ones
        self._models_made = 0
        self._lock = threading.RLock()
        self._takes_dict = True  # as the example is bound
        arguments: Arguments = {}
        if self._caller:
            listed = example if isinstance(example, tuple | list) else [example]
            arguments = dict(example) if isinstance(example, Mapping) else self._bind(listed, {})
        self._make_main(self._trace(arguments, enlarges=True), arguments)
        trees = self._main.program.trace.convention.arguments
        kind = getattr(trees.get(name_at(self._parameters, self._rest, 0)), "kind", None)
        self._takes_dict = isinstance(kind, type) and issubclass(kind, Mapping)
        self._watch()

    def __getattr__(self, name: str) -> Any:
        """What the package's tools ask of a model, they get from the first trace's."""
        if name.startswith("__") or "_main" not in vars(self):
            raise AttributeError(name)
        return getattr(self._main.program.model, name)

    @property
    def inputs(self) -> list[TensorInfo]:
        return self._main.program.model.inputs

    @property
    def outputs(self) -> list[TensorInfo]:
        return self._main.program.model.outputs

    @property
    def constraints(self) -> list[str]:
        return self._main.program.model.constraints

    @property
    def stats(self) -> Stats:
        models = {
            id(c.program.model): c.program.model for c in (self._main, *self._traced)
        }.values()
        each = [model.stats for model in models]
        return dataclasses.replace(
            each[0],
            compilations=sum(stats.compilations - 1 for stats in each) + self._models_made,
            fallbacks=list(dict.fromkeys(name for stats in each for name in stats.fallbacks)),
            arena_bytes=max(stats.arena_bytes for stats in each),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the trace of the example inputs, with the weights as they are now."""
        with forks.held_off(), self._lock:
            self._forget_what_is_stale()
            if self._main not in self._traced:
                trees = self._main.program.trace.convention.arguments
                arguments = build_arguments(trees, self._example_leaves)[0] if self._caller else {}
                self._make_main(self._trace(arguments, enlarges=True), arguments)
                self._watch()
            guards, program = self._main.guards_for_saving(self._example_leaves), self._main.program
            (self._compile(program.trace, guards) if guards else program.model).save(path)

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        arguments = self._bind(given, named) if given else named
        if not (self._entries.has_changed() or self._weights.has_changed()):
            for coverage in self._traced:
                program = coverage.program
                try:
                    leaves, holders = program.trace.convention.flatten(arguments)
                    if not coverage.is_known_to_hold(leaves):
                        continue
                except MismatchError:
                    continue
                return program.run(leaves, holders)
        with forks.held_off(), self._lock:
            program = self._coverage_of(arguments).program
        return program.run(*program.trace.convention.flatten(arguments))

    def _bind(self, given: Sequence[Any], named: Arguments) -> Arguments:
        if len(given) == 1 and not named and not self._takes_dict and _is_mapping(given[0]):
            return dict(given[0])
        names = self._parameters
        if len(given) > len(names):
            names = [name_at(names, self._rest, place) for place in range(len(given))]
        arguments = dict(zip(names, given, strict=False))
        if not named.keys().isdisjoint(arguments):
            twice = next(name for name in named if name in arguments)
            raise InputError(f"input {twice!r} is given both by position and by name")
        return arguments | named

    def _make_main(self, coverage: Coverage, arguments: Arguments) -> None:
        self._main = coverage
        flatten = coverage.program.trace.convention.flatten
        self._example_leaves = flatten(arguments)[0] if self._caller else []

    def _coverage_of(self, arguments: Arguments) -> Coverage:
        self._forget_what_is_stale()
        if not self._traced and not self._caller:
            self._main = self._trace(arguments, enlarges=False)
            self._watch()
        reasons, is_refuted = [], False
        for coverage in self._traced:
            try:
                if coverage.accept(coverage.program.trace.convention.flatten(arguments)[0]):
                    return coverage
                is_refuted = True
            except MismatchError as error:
                reasons.append(str(error))
        if not self._caller:
            raise InputError(reasons[0])
        try:
            coverage = self._trace(arguments, enlarges=not is_refuted)
        except UnsupportedError:
            raise
        except ModelError as error:
            raise InputError("; ".join([*reasons[:1], str(error)])) from error
        finally:
            self._watch()
        trees = [c.program.trace.convention.arguments for c in (coverage, self._main)]
        if self._main not in self._traced and trees[0] == trees[1]:
            self._make_main(coverage, arguments)
        if len(self._traced) == _MANY_TRACES:
            warnings.warn(
                f"the module has been traced {_MANY_TRACES} times, this time because "
                f"{reasons[-1] if reasons else 'a size is 0 or 1'}. Each trace is compiled; "
                "int(), len() and range() of a size need one for every value",
                stacklevel=3,
            )
        coverage.accept(coverage.program.trace.convention.flatten(arguments)[0])  # it may raise
        return coverage

    @without_collections()
    def _trace(self, arguments: Arguments, enlarges: bool) -> Coverage:
        if self._caller is None:
            assert isinstance(self._origin, ExportedProgram)
            return self._keep(self._compiled(trace_of(self._origin)))
        integers = Example(arguments).integers
        self._varying.update(p for p, n in integers.items() if self._integers.setdefault(p, n) != n)
        example = Example(arguments, self._varying - self._pinned)
        if coverage := self._most_general(self._caller, example, enlarges):
            return self._keep(coverage)
        if free := integers.keys() & example.paths:
            self._pinned |= free
            return self._trace(arguments, enlarges)
        raise UnsupportedError("the module computes something else when it is traced")

    def _most_general(
        self, caller: ModuleCaller, example: Example, enlarges: bool
    ) -> Coverage | None:
        """Returns None if the module can tell the trace's stand-ins from Python's numbers."""
        choices = list(example.blanks(enlarges))
        for blanks in choices:
            is_last = blanks is choices[-1]
            try:
                trace = trace_module(caller, example, blanks)
                if not is_last:
                    trace.sizes_of(example.leaves)
                coverage = self._compiled(trace)
            except (ModelError, MismatchError):
                if is_last and all(map(torch.is_tensor, blanks)):
                    raise
                continue  # some size of 0 or 1, or some integer, is meant as it is
            try:
                if (is_last and not trace.has_stand_ins) or coverage.accept(example.leaves):
                    return coverage
            except InputError:  # an example's values need not be valid: a real call will compare
                return coverage
        return None

    def _programs_in_use(self) -> list[TracedProgram]:
        return [*(coverage.program for coverage in self._traced), *self._retired]

    def _compiled(self, trace: Trace) -> Coverage:
        for other in self._programs_in_use():
            weights = [list(map(id, t.weights.values())) for t in (trace, other.trace)]
            # As text, in which 0, 0.0 and -0.0 are three arguments.
            if weights[0] == weights[1] and repr(trace.program) == repr(other.trace.program):
                model = other.model
                break
        else:
            model = self._compile(trace)
            self._models_made += 1
        return Coverage(TracedProgram(trace, model), self._caller)

    def _compile(self, trace: Trace, more_guards: Sequence[str] = ()) -> Model:
        shapes = self._shapes
        if shapes and self._models_made:  # a later trace may have other inputs
            ranks = {entry["name"]: len(entry["shape"]) for entry in trace.program["inputs"]}
            shapes = {
                name: sizes for name, sizes in shapes.items() if ranks.get(name) == len(sizes)
            }
        return Model(trace.source(more_guards), *self._settings, shapes, strict=True)

    def _keep(self, coverage: Coverage) -> Coverage:
        first, rest = self._traced[:1], self._traced[1:]
        self._traced, self._retired = [*first, *rest[2 - _MOST_TRACES :], coverage], []
        return coverage

    def _forget_what_is_stale(self) -> None:
        if self._weights.has_changed():
            self._traced, self._retired = [], []
        elif self._entries.has_changed():
            self._traced, self._retired = [], self._programs_in_use()

    def _watch(self) -> None:
        """From here on, a change to the module or to a weight ends every trace."""
        traces = [program.trace for program in self._programs_in_use()]
        if isinstance(self._origin, ExportedProgram):
            entries = EntryWatch([self._origin.state_dict, self._origin.constants])
        else:
            given = modules_in(tree for t in traces for tree in t.convention.arguments.values())
            entries = watch_modules(self._origin, *given)
        self._weights = WeightWatch(x for t in traces for x in (*t.weights.values(), *t.read))
        self._entries = entries
