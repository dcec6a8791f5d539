"""Prints a fused graph: each group's members, and why its roots are materialized."""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.fusion.fuser import Fused, FusedGraph


def format_fused(fused: FusedGraph) -> str:
    return "\n".join(_lines(fused))


def _lines(fused: FusedGraph) -> Iterator[str]:
    for step in fused.steps:
        if isinstance(step, Fused):
            phase = "init" if step.roots[0].is_static else "main"
            members = ", ".join(type(member.op).__name__ for member in step.members)
            kind = type(step.kernel).__name__ if step.kernel else "no kernel"
            yield f"{kind} in {phase}: {members}"
            for root in step.roots:
                yield f"  stores {root.type}: {fused.storage.reasons[root]}"
            continue
        yield f"{type(step.op).__name__} on the host"
        for region in step.op.regions:
            yield "  region:"
            yield from (f"    {line}" for line in _lines(fused.regions[region]))
