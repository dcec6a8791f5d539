"""A trace: a captured program with its weights, guards and calling convention."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from anyshape.errors import UnsupportedError
from anyshape.frontends.aten.archive import AtenSource
from anyshape.frontends.aten.program import VERSION, Program
from anyshape.pytorch.capture.conditions import failing, names_in
from anyshape.pytorch.capture.decomposition import decomposed
from anyshape.pytorch.capture.dimensions import Dimensions
from anyshape.pytorch.capture.graphs import WRAPPED, GraphWriter
from anyshape.pytorch.capture.intercepts import Comparison
from anyshape.pytorch.capture.structure import NUMBERS, Convention, MismatchError
from anyshape.pytorch.tensors import as_array

_SIZE_IN_TEXT = re.compile(r"L((?:\[[^\]]*\]|\.\w+)+?)\.size\(\)\[(\d+)\]")


@dataclass(frozen=True, eq=False)
class Trace:
    program: Program
    weights: dict[str, torch.Tensor]
    convention: Convention
    zero_one_guards: list[str]  # from torch's 0/1 specialization: they exclude sizes of 0 and 1
    branches: list[str]  # the 0/1 guards that Python code has branched on
    example_sizes: dict[str, int | None]
    state: dict[str, torch.Tensor]  # buffers that it writes: inputs, after the caller's
    written: list[int]  # the input that each of the last outputs is copied to
    numbers: dict[int, type]  # the outputs that are Python's numbers
    aliases: dict[int, int]  # the outputs that are another tensor: its place in inputs and outputs
    read: Sequence[torch.Tensor] = ()  # more tensors that it depends on
    has_stand_ins: bool = False  # for Python's numbers or their types, which code could tell apart

    def source(self, more_guards: Sequence[str] = ()) -> AtenSource:
        program = self.program.copy()
        program["guards"] = [*program["guards"], *more_guards]
        return source_of(program, self.weights)

    def sizes_of(self, leaves: Sequence[Any]) -> dict[str, int]:
        """Returns the leaves' sizes by name.

        Raises `MismatchError` unless the trace holds for them, 0/1 guards aside.
        """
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


def capture(
    exported: ExportedProgram,
    convention: Convention,
    comparisons: Sequence[Comparison] | None = None,
) -> Trace:
    """Only a module that was traced here has `comparisons`."""
    is_ours, written_guards = comparisons is not None, _written_guards(exported)
    # Without a user's bounds, the ranges only repeat the guards, and hide which are 0/1 guards.
    ranges = {} if is_ours else exported.range_constraints
    inner_sizes = _sizes_in(exported)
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
    dimensions.collect(
        ranges, _in_our_names(written_guards, dimensions), inner_sizes | _sizes_in(exported)
    )
    branches = dimensions.collect_branches(comparisons or ())

    returned = list(zip(signature.output_specs, writer.write_calls(), strict=True))
    own = [x for spec, x in returned if spec.kind == OutputKind.USER_OUTPUT]
    own = [x for x in own if is_ours or isinstance(x, torch.fx.Node)]  # else it is in the tree
    changed = [x for spec, x in returned if spec.kind != OutputKind.USER_OUTPUT]
    writer.graph["results"] = writer.encode([*own, *changed])
    written = [places[target] for target in updates]
    given = {node: places[node.name] for node in placeholders if node.name in places}
    given.update(zip(changed, written, strict=True))
    given = {node: place for node, place in given.items() if place < len(convention.input_names)}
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
        dimensions.zero_one_guards,
        branches,
        dimensions.examples,
        {_own_name(target): tensor for target, _, tensor in buffers},
        written,
        {place: kind for place, kind in enumerate(kinds) if kind in NUMBERS.values()},
        _aliases(own, given, len(dimensions.inputs)),
    )


def _aliases(results: Sequence[Any], given: Mapping[Any, int], inputs: int) -> dict[int, int]:
    first, found = dict(given), {}
    for place, node in enumerate(results):
        is_tensor = isinstance(node, torch.fx.Node) and torch.is_tensor(node.meta["val"])
        if is_tensor and first.setdefault(node, inputs + place) != inputs + place:
            found[place] = first[node]
    return found


def _sizes_in(exported: ExportedProgram) -> set[Any]:
    """Returns the symbolic sizes of every tensor, as sympy expressions."""
    values = pytree.tree_leaves([node.meta.get("val") for node in exported.graph.nodes])
    sizes: Any = (size for x in values if torch.is_tensor(x) for size in x.shape)
    return {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}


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
