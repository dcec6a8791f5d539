"""A recording is a trace of a whole call, with all that it takes to run it in another process."""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame
from torch.utils import _pytree as pytree

from anyshape.compiler import without_collections
from anyshape.frontends.aten.fallbacks import FALLBACK
from anyshape.frontends.aten.lowering import check_support
from anyshape.frontends.aten.program import Node, Program
from anyshape.pytorch.capture.standalone import output_name, trace_call
from anyshape.pytorch.capture.structure import Arguments, Parameters, leaves, tensors_in
from anyshape.pytorch.pretrained.caches import Group, parts_of
from anyshape.pytorch.pretrained.examples import cache_in, with_one_batch, without_cache
from anyshape.pytorch.pretrained.size_tests import sizes_tested_last
from anyshape.pytorch.pretrained.traced_cache import free_buffers
from anyshape.pytorch.pretrained.watch import Reads, Watch
from anyshape.pytorch.pretrained.whole_operators import operators_kept_whole


class UnrecordableError(Exception):
    """The call has a trace, but that is not all that it does."""


@dataclass(frozen=True)
class Recording:
    program: Program  # it gives the result's tensors, and then the cache's new positions
    inputs: list[str]  # the names of the arguments' tensors, and then of the cache's
    weights: list[str]  # the parameters and buffers that it reads
    constants: dict[str, torch.Tensor]
    groups: list[Group]
    updated: dict[int, bool]  # which layers of cross-attention have their keys afterwards
    result: bytes  # a pickle, with references in place of tensors
    classes: tuple[type, ...]  # of the cache
    reads: Reads
    digest: str


class EagerCall(NamedTuple):
    """A call that PyTorch has answered, which shows what a result and a cache look like."""

    tensors: Sequence[torch.Tensor]  # of its arguments
    cache: Any
    groups: list[Group]
    result: Any
    may_have_drawn: bool  # the generator has moved, perhaps in another thread


def flattened(arguments: Arguments) -> tuple[list[Any], Any]:
    """Returns the leaves, with None for the cache, and a description of their structure."""
    items, structure = list[Any](), list[str]()
    for name, value in without_cache(arguments).items():
        is_leaf = value is None or isinstance(value, torch.Tensor | int)
        own, tree = ([value], "") if is_leaf else pytree.tree_flatten(value)
        items += own
        structure.append(f"{name}{tree}")
    return items, tuple(structure)


def tensors_of(example: Arguments) -> list[torch.Tensor]:
    given = [x for x in flattened(example)[0] if torch.is_tensor(x)]
    return given + [x for group in _slots(example) for x in group]


def _slots(example: Arguments) -> list[list[torch.Tensor]]:
    return [] if (cache := cache_in(example)) is None else cache.slots.groups


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers(remove_duplicate=False))


def record(module: torch.nn.Module, forward: Any, example: Arguments, call: EagerCall) -> Recording:
    """Raises `UnrecordableError` if the call does more than give a result and extend its cache."""
    used: dict[str, torch.Tensor] = {}
    whole = with_one_batch(forward, example)
    with (
        convert_frame.compile_lock,
        without_collections(),
        sizes_tested_last(),
        operators_kept_whole(),
    ):
        trace = trace_call(module, Parameters([]), example, used, function=whole, in_one_pass=True)
    if trace.has_effects or trace.changed:
        raise UnrecordableError("it changes Python's objects")
    if call.may_have_drawn and f'"{FALLBACK}"' in json.dumps(trace.program["graph"]):
        raise UnrecordableError("it may draw random numbers")
    check_support(trace.program["graph"])
    watch = watch_for(
        module, forward, classes := _classes_in(example), reads := Reads.of(trace.codes)
    )
    named, held = weights_of(module), set(map(id, watch.tensors))
    constants = {name: x for name, x in used.items() if name not in named}
    if not held.isdisjoint(map(id, constants.values())):
        raise UnrecordableError("it reads a tensor that is neither a parameter nor a buffer")
    if not all(x.is_contiguous() and x.is_cpu and not x.is_complex() for x in used.values()):
        raise UnrecordableError("a weight is not dense")
    result, outputs = _pickled(call, named)
    program = _with_outputs(trace.program, outputs, call)
    paths = {id(x): path for path, x in tensors_in(example).items()}
    free_buffers(program, [[paths[id(x)] for x in group] for group in _slots(example)])
    inputs = [paths[id(x)] for x in tensors_of(example)]
    weights, updated = list(used.keys() - constants.keys()), getattr(call.cache, "is_updated", {})
    parts = program, inputs, sorted(weights), constants, call.groups, dict(updated), result
    return Recording(*parts, classes, reads, watch.digest)


def _classes_in(arguments: Arguments) -> tuple[type, ...]:
    cache = cache_in(arguments)
    return () if cache is None else tuple(type(x) for x in (cache, *parts_of(cache)))


def watch_for(module: torch.nn.Module, forward: Any, classes: Any, reads: Reads) -> Watch:
    with convert_frame.compile_lock:  # a trace patches some of what is watched
        return Watch((module, forward, classes), reads)


def _with_outputs(program: Program, wanted: list[str], call: EagerCall) -> Program:
    """Leaves out the results that only hand an argument back, and stacks each group's new part."""
    found = dict(zip(program["outputs"], program["graph"]["results"], strict=True))
    new = {name.rpartition(".new.")[2]: name for name in found if name.startswith("updated.")}
    slots = {
        number: [f"{number}_{member}" for member in range(len(group.members))]
        for number, group in enumerate(call.groups)
        if group.grows
    }
    returned = {name for name, _ in _returned(call)}
    if new.keys() != set().union(*slots.values()) or found.keys() - new.values() != returned:
        raise UnrecordableError("it writes to a tensor, or returns a size")
    graph = program["graph"]
    program["outputs"], graph["results"] = list(wanted), [found[name] for name in wanted]
    for number, members in slots.items():
        name, parts = f"new.{number}", [found[new[member]] for member in members]
        stack = Node(
            name=name,
            op="stack",
            args=[parts, 0],
            dtypes=[call.groups[number].stored],
            origin="the cache",
        )
        graph["nodes"].append(stack)
        graph["results"].append({"value": name})
        program["outputs"].append(name)
    return program


def _returned(call: EagerCall) -> Iterator[tuple[str, torch.Tensor]]:
    """By the names that a trace gives them."""
    for path, x in leaves(call.result, "", {id(call.cache)}):
        if torch.is_tensor(x):
            yield output_name(path), x


def _pickled(call: EagerCall, weights: Mapping[str, torch.Tensor]) -> tuple[bytes, list[str]]:
    """Returns the result as a pickle, and the names of the outputs that it refers to."""
    places: dict[int, Any] = {id(x): ("argument", n) for n, x in enumerate(call.tensors)}
    taken = {x.untyped_storage().data_ptr() for x in (*call.tensors, *weights.values())}
    outputs: list[str] = []
    for name, x in _returned(call):
        if id(x) not in places:
            if x.numel() and x.untyped_storage().data_ptr() in taken:
                raise UnrecordableError(f"its result '{name}' is a view of another tensor")
            taken.add(x.untyped_storage().data_ptr())
            places[id(x)] = "output", len(outputs), None if x.is_contiguous() else x.dim_order()
            outputs.append(name)
    if call.cache is not None:
        places[id(call.cache)] = ("cache",)
    pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": lambda _, x: places.get(id(x))})
    pickler(data := io.BytesIO()).dump(call.result)
    return data.getvalue(), outputs


class Result(pickle.Unpickler):
    """Builds a call's result anew."""

    def __init__(self, data: bytes, arguments: Sequence[Any], outputs: list[Any], cache: Any):
        super().__init__(io.BytesIO(data))
        self._arguments, self._outputs, self._cache = arguments, outputs, cache

    def persistent_load(self, place: Any) -> Any:
        match place:
            case "argument", number:
                return self._arguments[number]
            case "output", number, order:
                if order and (x := self._outputs[number]).dim_order() != order:
                    self._outputs[number] = torch.empty_permuted(
                        x.shape, order, dtype=x.dtype
                    ).copy_(x)
                return self._outputs[number]
        return self._cache
