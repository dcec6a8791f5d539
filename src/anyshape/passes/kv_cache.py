"""Rewrites a decoder so that its KV cache is updated in place.

Exporters write `present = concat(past, new)`, so each step copies the whole cache. Here `past`
becomes the filled part of a larger array, and only `new` is returned, for the caller to append.
The concatenation is then not an output, and folds into the loads of attention.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anyshape import dims
from anyshape.dims import Size, Symbol
from anyshape.graph import Module, TensorType, Value
from anyshape.graph.dtypes import BOOL, FLOAT16, FLOAT32
from anyshape.passes.rewrite import eliminate_dead_code, replay
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import replaced
from anyshape.primitives.control import Item
from anyshape.primitives.pointwise import Cast
from anyshape.primitives.views import Concat

# An empty input whose shape is (positions cached, positions to return, 0).
POSITIONS = "<positions>"


class Cache(NamedTuple):
    """One tensor of the KV cache: `output` is `input` with new positions appended along `axis`."""

    input: str
    output: str
    axis: int
    is_narrowed: bool = False  # a float32 cache is kept as float16


def find_caches(module: Module, narrows: bool) -> list[Cache]:
    names = dict(zip(module.graph.inputs, module.input_names, strict=True))
    types = dict(zip(module.input_names, module.input_types, strict=True))
    found: dict[str, Cache] = {}
    for output, value in zip(module.output_names, module.graph.outputs, strict=True):
        joined = _behind_widening(value)
        if isinstance(joined.op, Concat) and len(joined.operands) == 2:
            name, axis = names.get(_behind_widening(joined.operands[0])), joined.op.axis
            is_cache = name and value.rank > 2 and types[name].dtype == value.dtype
            if name and is_cache and not isinstance(types[name].shape[axis], int):
                found.setdefault(
                    name, Cache(name, output, axis, narrows and value.dtype == FLOAT32)
                )
    return list(found.values())


def _behind_widening(x: Value) -> Value:
    """`x` without a cast between 16 and 32 bits. A 16-bit cache survives that round trip."""
    if isinstance(x.op, Cast) and {x.dtype.name, x.operands[0].dtype.name} in (
        {"float16", "float32"},
        {"bfloat16", "float32"},
    ):
        return x.operands[0]
    return x


def input_types(types: dict[str, TensorType], caches: Sequence[Cache]) -> dict[str, TensorType]:
    """The input types of the module that `update_caches_in_place` returns."""
    past = types[caches[0].input].shape[caches[0].axis]
    changed = dict(types)
    for name, _, axis, is_narrowed in caches:
        shape = replaced(types[name].shape, axis, dims.symbol("<capacity>"))
        changed[name] = TensorType(FLOAT16 if is_narrowed else types[name].dtype, shape)
    return {POSITIONS: TensorType(BOOL, (past, dims.symbol("<returned>"), 0)), **changed}


def update_caches_in_place(module: Module, caches: Sequence[Cache]) -> Module:
    """The module with in-place caches. Other per-position outputs keep only their last rows.

    The shape of the input `POSITIONS` says how many.
    """
    old_types = dict(zip(module.input_names, module.input_types, strict=True))
    types, b = input_types(old_types, caches), GraphBuilder(module.graph.facts)
    b.facts.origin = "the key-value cache"
    inputs = {name: b.input(declared, name) for name, declared in types.items()}
    past, returned, _ = types[POSITIONS].shape
    bound = {size for declared in types.values() for size in declared.shape}
    for name, _, axis, _ in caches:
        length = old_types[name].shape[axis]
        if length not in bound:  # the model has another name for each cache's length
            symbol = dims.as_atom(length)
            assert isinstance(symbol, Symbol)
            b.emit_control(Item((), (symbol,)), b.sizes(past))
            bound.add(length)
        b.facts.require(dims.le(length, types[name].shape[axis]), "the cache must hold its past")
        inputs[name] = b.cast(b.slice(inputs[name], axis, 0, length), old_types[name].dtype)
    values = replay(b, module.graph, [inputs[name] for name in module.input_names])
    outputs = dict(zip(module.output_names, values, strict=True))
    steps: set[Size] = set()
    for past_name, name, axis, _ in caches:
        outputs[name] = b.cast(_behind_widening(outputs[name]).operands[1], types[past_name].dtype)
        steps.add(b.shape_of(outputs[name])[axis])
    b.facts.origin = "the positions to return"
    for name in sorted(outputs.keys() - {cache.output for cache in caches}):
        for axis, size in enumerate(b.shape_of(outputs[name])):
            if size in steps and not isinstance(size, int):
                count = dims.minimum(returned, size)
                outputs[name] = b.slice(outputs[name], axis, size - count, count)
                break
    graph = eliminate_dead_code(b.finish([outputs[name] for name in module.output_names]))
    return Module(graph, tuple(types), tuple(types.values()), module.output_names)
