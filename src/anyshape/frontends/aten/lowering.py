"""Lowers an ATen graph to primitives, node by node."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anyshape.errors import UnsupportedError
from anyshape.frontends.aten.calls import LOWERINGS, Call, Operand, Real
from anyshape.frontends.aten.fallbacks import FALLBACK, lower_fallback
from anyshape.frontends.aten.operators.complex_numbers import (
    Complex,
    involves_complex,
    lower_complex,
)
from anyshape.frontends.aten.program import Graph, Node
from anyshape.frontends.extensions import DOMAIN, NodeCall, find_extension
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT64, INT64
from anyshape.primitives import GraphBuilder
from anyshape.primitives.sources import Parameter
from anyshape.runtime.dtypes import dtype_named

_EXTENSION = f"{DOMAIN}::"
_MOST_NAMED = 8


def is_supported(op: str) -> bool:
    if op.startswith(_EXTENSION):
        return find_extension(op.removeprefix(_EXTENSION)) is not None
    return op in LOWERINGS or op in ("weight", "getitem", FALLBACK)


def has_extensions(graph: Graph) -> bool:
    return any(node["op"].startswith(_EXTENSION) for node in _all_nodes(graph))


def check_support(graph: Graph) -> None:
    """Raises one error that names the unsupported operators, each with its first use."""
    missing: dict[str, str] = {}
    for node in _all_nodes(graph):
        if not is_supported(node["op"]):
            missing.setdefault(node["op"], node["origin"])
    if missing:
        listed = list(missing.values())
        more = [f"{len(listed) - _MOST_NAMED} more"] if len(listed) > _MOST_NAMED else []
        raise UnsupportedError(
            f"unsupported operators: {'; '.join([*listed[:_MOST_NAMED], *more])}"
        )


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph["nodes"]:
        yield node
        for argument in node["args"]:
            if isinstance(argument, dict) and "graph" in argument:
                yield from _all_nodes(argument["graph"])


def lower_graph(
    graph: Graph,
    weights: Mapping[str, Array | Parameter],
    b: GraphBuilder,
    arguments: Sequence[Any],
) -> list[Any]:
    """Lowers every node, and returns the graph's results, which are tensors and numbers."""
    values = dict(zip(graph["parameters"], arguments, strict=True))

    def decode(data: Any) -> Any:
        match data:
            case list():
                return list(map(decode, data))
            case {"value": name}:
                return values[name]
            case {"float": text}:
                return float(text)
            case {"complex": parts}:
                return complex(*decode(parts))
            case {"graph": inner}:
                return functools.partial(lower_graph, inner, weights)
            case {"attributes": named}:
                return {name: decode(entry) for name, entry in named.items()}
        return data

    for node in graph["nodes"]:
        op, args = node["op"], decode(node["args"])
        b.facts.origin = node["origin"]
        call = Call(b, op, [dtype_named(name) if name else None for name in node["dtypes"]])
        if op == "weight":
            weight = weights[args[0]]
            values[node["name"]] = (
                b.emit(weight) if isinstance(weight, Parameter) else b.constant(weight)
            )
        elif op == "getitem":
            if args[1] >= len(args[0]):
                call.unsupported(f"result {args[1]} of the operator")
            values[node["name"]] = args[0][args[1]]
        elif op == FALLBACK:
            values[node["name"]] = lower_fallback(call, *args)
        elif involves_complex(call, args):
            values[node["name"]] = lower_complex(call, args)
        else:
            results = LOWERINGS[op](call, *args) if op in LOWERINGS else _extension(call, *args)
            values[node["name"]] = _converted(call, results)
    return list(map(decode, graph["results"]))


def as_output(b: GraphBuilder, x: Operand | Complex) -> Value:
    """Returns a result as a tensor: a number becomes a scalar."""
    if isinstance(x, Complex):
        raise UnsupportedError("a result cannot be complex: return its torch.view_as_real")
    if isinstance(x, Real):
        return x.value
    return b.scalar(x, FLOAT64 if isinstance(x, float) else INT64)


def _converted(c: Call, results: Any) -> Any:
    if not isinstance(results, list | tuple):
        return results if c.dtypes[0] is None else c.tensor(results, c.dtype)
    pairs = zip(results, c.dtypes, strict=False)
    return [x if dtype is None else c.tensor(x, dtype) for x, dtype in pairs]


def _extension(c: Call, inputs: list[Value | None], attributes: dict[str, Any]) -> Any:
    """Lowers a custom operator of the kit. Its attributes that vary follow its inputs."""
    name = c.op.removeprefix(_EXTENSION)
    extension = find_extension(name)
    assert extension is not None
    tensors = [x if x is None or isinstance(x, Value) else c.b.sizes(x) for x in inputs]
    results = extension(c.b, NodeCall(name, tensors, attributes, None))
    return results[0] if len(results) == 1 else results
