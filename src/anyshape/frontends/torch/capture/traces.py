"""One traced program, with what it takes to call it as its module is called."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from anyshape.errors import UnsupportedError
from anyshape.frontends.torch.archive import AtenSource
from anyshape.frontends.torch.capture.decomposition import decomposed
from anyshape.frontends.torch.capture.dimensions import Dimensions
from anyshape.frontends.torch.capture.graphs import WRAPPED, GraphWriter
from anyshape.frontends.torch.capture.structure import (
    NUMBERS,
    Constant,
    MismatchError,
    Outcome,
    Slot,
    Tree,
    build,
    from_spec,
    match,
)
from anyshape.frontends.torch.capture.tensors import as_array
from anyshape.frontends.torch.program import VERSION, Program

Arguments = dict[str, Any]  # by the names of the parameters

_SIZE_IN_TEXT = re.compile(r"L((?:\[[^\]]*\]|\.\w+)+?)\.size\(\)\[(\d+)\]")


class Convention(NamedTuple):
    """How the inputs of a program, in order, sit in a call's arguments, and its outputs after."""

    arguments: dict[str, Tree]
    input_names: list[str]
    outcome: Outcome
    output_names: list[str]

    def flatten(self, arguments: Arguments) -> tuple[list[Any], list[Any]]:
        """The leaves and the holders. May raise `MismatchError`."""
        if arguments.keys() != self.arguments.keys():
            unknown = [name for name in arguments if name not in self.arguments]
            missing = [name for name in self.arguments if name not in arguments]
            problem = (
                f"unknown input {unknown[0]!r}" if unknown else f"missing input {missing[0]!r}"
            )
            raise MismatchError(f"{problem}: it was traced with {list(self.arguments)}")
        leaves: list[Any] = []
        holders: list[Any] = []
        for name, tree in self.arguments.items():
            match(tree, arguments[name], name, leaves, holders)
        return leaves, holders


def build_arguments(
    trees: Mapping[str, Tree], leaves: Sequence[Any]
) -> tuple[Arguments, list[Any]]:
    holders: list[Any] = []
    return {name: build(tree, leaves, holders) for name, tree in trees.items()}, holders


@dataclass(frozen=True, eq=False)
class Trace:
    program: Program
    weights: dict[str, torch.Tensor]
    convention: Convention
    habits: list[str]
    example_sizes: dict[str, int | None]
    state: dict[str, torch.Tensor]  # buffers that it writes: inputs, after the caller's
    written: list[int]  # the input that each of the last outputs is copied to
    numbers: dict[int, type]  # the outputs that are Python's numbers

    def source(self, more_guards: Sequence[str] = ()) -> AtenSource:
        program = self.program.copy()
        program["guards"] = [*program["guards"], *more_guards]
        return source_of(program, self.weights)

    def sizes_of(self, leaves: Sequence[Any]) -> dict[str, int]:
        """Raises `MismatchError` unless the trace holds for them, habits aside."""
        sizes: dict[str, int] = {}
        for entry, leaf in zip(self.program["inputs"], leaves, strict=False):
            if "holds" in entry:
                sizes[entry["holds"]] = leaf
                continue
            shape, dtype = entry["shape"], str(leaf.dtype).removeprefix("torch.")
            wanted = [
                sizes.setdefault(size, actual) if isinstance(size, str) else size
                for size, actual in zip(shape, leaf.shape, strict=False)
            ]
            if (dtype, leaf.ndim, list(leaf.shape)) != (entry["dtype"], len(shape), wanted):
                known = [f"{s} is {sizes[s]}" for s in shape if isinstance(s, str) and s in sizes]
                raise MismatchError(
                    f"input {entry['name']!r} must be "
                    f"{entry['dtype']}[{', '.join(map(str, shape))}]"
                    f"{', where ' * bool(known)}{' and '.join(known)}, "
                    f"but it is {dtype}{list(leaf.shape)}"
                )
        for text in failing(self.program["guards"], sizes):
            values = [f"{name} is {sizes[name]}" for name in names_in(text, sizes)]
            raise MismatchError(f"the trace holds only where {text}, but {' and '.join(values)}")
        return sizes


def source_of(program: Program, weights: Mapping[str, torch.Tensor]) -> AtenSource:
    return AtenSource(program, {name: as_array(x.detach().cpu()) for name, x in weights.items()})


def names_in(text: str, sizes: Mapping[str, Any]) -> list[str]:
    return [name for name in dict.fromkeys(re.findall(r"\w+", text)) if name in sizes]


def failing(guards: Sequence[str], sizes: Mapping[str, int]) -> tuple[str, ...]:
    """The guards come from the tracer in this process, never from a saved model."""
    return tuple(text for text in guards if not _holds(text, sizes))


_COMPILED: dict[str, Any] = {}


def _holds(text: str, sizes: Mapping[str, int]) -> bool:
    if text not in _COMPILED:
        _COMPILED[text] = compile(text, "<guard>", "eval")
    try:
        return bool(eval(_COMPILED[text], {"math": math, "torch": torch}, sizes))
    except ArithmeticError:
        return False


def capture(exported: ExportedProgram, convention: Convention | None = None) -> Trace:
    """Without a `convention`, the program is called as it was exported."""
    is_ours, written_guards = convention is not None, _written_guards(exported)
    # Where no user has set bounds, the ranges only repeat the guards, and hide which are habits.
    ranges = {} if is_ours else exported.range_constraints
    convention = convention or _convention_of(exported)
    exported = decomposed(exported)
    signature, weights = exported.graph_signature, dict[str, torch.Tensor]()
    writer, dimensions = GraphWriter(exported.graph_module, weights), Dimensions()
    updates = [s.target for s in signature.output_specs if s.kind != OutputKind.USER_OUTPUT]
    stored = {**exported.state_dict, **exported.constants}
    names, places, buffers = iter(convention.input_names), dict[str | None, int](), []
    placeholders = exported.graph.find_nodes(op="placeholder")
    for spec, node in zip(signature.input_specs, placeholders, strict=True):
        traced = node.meta.get("val")
        if spec.kind == InputKind.USER_INPUT and hasattr(spec.arg, "value"):
            writer.alias(node, writer.encode(spec.arg.value))
        elif spec.kind == InputKind.USER_INPUT:
            places[node.name] = len(dimensions.inputs)
            dimensions.declare(next(names), traced)
            writer.parameter(node, is_number=not torch.is_tensor(traced))
        elif not isinstance(tensor := stored.get(spec.target or ""), torch.Tensor):
            raise UnsupportedError(f"the program needs '{node.name}', which is not a tensor")
        elif spec.target in updates:
            buffers.append((spec.target, node, tensor))
        else:
            writer.weight(node, _own_name(spec.target), tensor)
    for target, node, tensor in buffers:
        places[target] = len(dimensions.inputs)
        dimensions.declare(_own_name(target), tensor)
        writer.parameter(node)
    dimensions.collect(ranges, _in_our_names(written_guards, dimensions))

    returned = list(zip(signature.output_specs, writer.write_calls(), strict=True))
    own = [x for spec, x in returned if spec.kind == OutputKind.USER_OUTPUT]
    own = [x for x in own if is_ours or isinstance(x, torch.fx.Node)]  # else it is in the tree
    changed = [x for spec, x in returned if spec.kind != OutputKind.USER_OUTPUT]
    writer.graph["results"] = writer.encode([*own, *changed])
    written = [places[target] for target in updates]
    outputs = [
        *(
            f"output.{name}".rstrip(".") if name[:1] in "0123456789" else name
            for name in convention.output_names
        ),
        *(f"updated.{dimensions.inputs[place]['name']}" for place in written),
    ]
    types = [type(x.meta["val"] if isinstance(x, torch.fx.Node) else x) for x in own]
    kinds = [NUMBERS.get(kind, kind) for kind in types]
    return Trace(
        Program(
            version=VERSION,
            inputs=dimensions.inputs,
            guards=dimensions.guards,
            graph=writer.graph,
            outputs=outputs,
        ),
        weights,
        convention,
        dimensions.habits,
        dimensions.examples,
        {_own_name(target): tensor for target, _, tensor in buffers},
        written,
        {place: kind for place, kind in enumerate(kinds) if kind in NUMBERS.values()},
    )


def _own_name(target: str | None) -> str:
    return str(target).removeprefix(f"{WRAPPED}.")


def _written_guards(exported: ExportedProgram) -> list[str]:
    """A program from a file has lost the tracer's guards, and has them only as text."""
    values = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
    environments = [x.fake_mode.shape_env for x in values if isinstance(x, FakeTensor)]
    is_fresh = any(environment and environment.guards for environment in environments)
    return [] if is_fresh else list(getattr(exported, "_guards_code", []))


def _in_our_names(guards: Sequence[str], dimensions: Dimensions) -> list[str]:
    """torch writes an axis as `L['x'].size()[0]`. Guards on anything else are left to the trees."""
    shapes = {entry["name"].replace(".", "_"): entry["shape"] for entry in dimensions.inputs}

    def rename(found: re.Match[str]) -> str:
        path = "_".join(re.findall(r"\w+", found[1]))
        if path not in shapes:
            raise UnsupportedError(f"the program has a condition on {found[0]}, which is no input")
        return str(shapes[path][int(found[2])])

    renamed = [_SIZE_IN_TEXT.sub(rename, text) for text in guards]
    return [text for text in renamed if "L[" not in text]


def parameters_of(exported: ExportedProgram) -> list[str]:
    """The names of the positional arguments, then of the keyword arguments."""
    positional, named = (exported.call_spec.in_spec.child(place) for place in (0, 1))
    signature = exported.module_call_graph[0].signature
    names = list(signature.forward_arg_names or []) if signature else []
    names += [f"args_{place}" for place in range(len(names), positional.num_children)]
    return [*names[: positional.num_children], *named.context]


def _convention_of(exported: ExportedProgram) -> Convention:
    def leaves(specs: Sequence[Any], names: list[str]) -> Callable[[str], Tree]:
        remaining = iter(specs)

        def leaf(path: str) -> Tree:
            argument = next(remaining).arg
            if hasattr(argument, "value"):
                return Constant(argument.value)
            names.append(path)
            return Slot(len(names) - 1, type(argument).__name__ == "TensorArgument")

        return leaf

    signature, (in_spec, out_spec) = exported.graph_signature, exported.call_spec
    inputs: list[str] = []
    outputs: list[str] = []
    leaf = leaves([s for s in signature.input_specs if s.kind == InputKind.USER_INPUT], inputs)
    specs = [*in_spec.child(0).children(), *in_spec.child(1).children()]
    arguments = {
        name: from_spec(spec, name, leaf)
        for name, spec in zip(parameters_of(exported), specs, strict=True)
    }
    leaf = leaves([s for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT], outputs)
    return Convention(arguments, inputs, Outcome(from_spec(out_spec, "", leaf)), outputs)
