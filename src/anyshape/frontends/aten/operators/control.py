"""Lowerings of control flow: torch.cond, while_loop, map and scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anyshape import dims
from anyshape.dims import Size, eq
from anyshape.frontends.aten.calls import Call, lowers
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL
from anyshape.primitives import GraphBuilder, build_if, build_loop
from anyshape.primitives.regions import ENDLESS, Turn

Subgraph = Callable[[GraphBuilder, Sequence[Any]], list[Any]]


def _truth(b: GraphBuilder, test: Value | Size) -> Size:
    return b.item(b.cast(test, BOOL)) if isinstance(test, Value) else test


def _as_tensors(b: GraphBuilder, entries: Sequence[Any]) -> list[Value]:
    return [x if isinstance(x, Value) else b.sizes(x) for x in entries]


def _as_traced(b: GraphBuilder, tensors: Sequence[Value], dtypes: Sequence[Any]) -> list[Any]:
    """Integers travel through regions as scalar tensors."""
    return [b.item(x) if dtype is None else x for x, dtype in zip(tensors, dtypes, strict=True)]


@lowers("cond")
def cond(
    c: Call, test: Value | Size, then: Subgraph, otherwise: Subgraph, operands: Sequence[Any]
) -> list[Any]:
    results = build_if(
        c.b,
        _truth(c.b, test),
        lambda r: _as_tensors(r, then(r, operands)),
        lambda r: _as_tensors(r, otherwise(r, operands)),
    )
    return _as_traced(c.b, results, c.dtypes)


@lowers("while_loop")
def while_loop(
    c: Call, test: Subgraph, body: Subgraph, initial: Sequence[Any], others: Sequence[Any]
) -> list[Any]:
    def step(r: GraphBuilder, _: Size, states: list[Value]) -> Turn:
        updated = body(r, [*_as_traced(r, states, c.dtypes), *others])
        return _as_tensors(r, test(r, [*updated, *others]))[0], _as_tensors(r, updated), []

    b = c.b
    limit = dims.if_zero(_truth(b, test(b, [*initial, *others])[0]), 0, ENDLESS)
    return _as_traced(b, build_loop(b, limit, _as_tensors(b, initial), step), c.dtypes)


@lowers("scan")
def scan(
    c: Call, body: Subgraph, initial: Sequence[Value], rows: Sequence[Value], others: Sequence[Any]
) -> list[Value]:
    def step(r: GraphBuilder, turn: Size, states: list[Value]) -> Turn:
        results = body(
            r, [*states, *(r.squeeze(r.slice(x, 0, turn, 1), [0]) for x in rows), *others]
        )
        return r.constant(True), results[: len(states)], results[len(states) :]

    for x in rows:
        c.facts.require(eq(x.shape[0], rows[0].shape[0]), "scanned tensors must have one length")
    return list(build_loop(c.b, rows[0].shape[0], initial, step))


@lowers("map_impl")
def map_rows(c: Call, body: Subgraph, rows: Sequence[Value], others: Sequence[Any]) -> list[Value]:
    return scan(c, body, [], rows, others)
