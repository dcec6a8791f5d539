"""All that `explain` shows, as the JSON that it prints."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anyshape.cli.explain.examination import Examination
from anyshape.cli.explain.findings import findings_of, profile_of
from anyshape.cli.explain.groups import Groups, repeats_in, title_of
from anyshape.graph import Graph
from anyshape.host.printer import step_lines
from anyshape.host.program import Plan, all_steps
from anyshape.runtime.abi import ALIGNMENT


def explanation(source: str, target: str, found: Examination) -> dict[str, Any]:
    module, program = found.module, found.program
    groups = Groups(found)
    for group in groups.all:
        group["title"] = title_of(group)
    inputs = zip(module.input_names, module.input_types, strict=True)
    outputs = zip(module.output_names, module.graph.outputs, strict=True)
    profile = profile_of(groups.all, found.measurement) if found.measurement else None
    return {
        "model": source,
        "target": target,
        "sizes": found.call.sizes,
        "inputs": {name: str(declared) for name, declared in inputs},
        "outputs": {name: str(value.type) for name, value in outputs},
        "findings": findings_of(groups.all, profile),
        "profile": profile,
        "groups": groups.all,
        "repeats": repeats_in(group for group in groups.all if group["phase"] == "main"),
        "guards": list(_guards(module.graph)),
        "memory": _memory(found, groups),
        "host": {
            "init": step_lines(program.init, program),
            "main": step_lines(program.main, program),
        },
        "kernels": [listing.text for _, listing in program.kernels],
    }


def _guards(graph: Graph) -> Iterator[dict[str, str]]:
    for guard in graph.facts.guards:
        yield {
            "condition": str(guard.condition),
            "kind": "assumption" if guard.is_assumption else "requirement",
            "origin": guard.origin,
            "reason": guard.reason,
        }
    for node in graph.nodes:
        for region in node.op.regions:
            yield from _guards(region)


def _memory(found: Examination, groups: Groups) -> dict[str, Any]:
    """Lays out the arenas as main would in this call, one above the other."""
    buffers: list[dict[str, Any]] = []
    heights: dict[int, int] = {}
    is_estimate = False
    for plan in (step for step in all_steps(found.program.main) if isinstance(step, Plan)):
        ends: list[int] = []
        for place in plan.places:
            size, start = found.estimate_of(place.size), max((0, *(ends[i] for i in place.above)))
            is_estimate |= found.value_of(place.size) is None
            ends.append(start + size + -size % ALIGNMENT)
            where = {"arena": plan.slot, "offset": start, "bytes": size, "size": str(place.size)}
            for users in filter(None, map(groups.users.get, place.cells)):
                buffers.append({**where, "first": users[0], "last": users[-1]})
        heights[plan.slot] = max(heights.get(plan.slot, 0), *ends)
    slots = list(heights)
    for buffer in buffers:
        buffer["arena"] = slots.index(buffer["arena"])
        buffer["offset"] += sum(heights[slot] for slot in slots[: buffer["arena"]])
    layout = found.program.layout
    copied = sum(array.nbytes for array in layout.constants.values())
    return {
        "weight_bytes": copied + sum(layout.persistent.values()),
        "arena_bytes": sum(heights.values()),
        "unshared_bytes": sum(buffer["bytes"] for buffer in buffers),
        "is_estimate": is_estimate,
        "buffers": buffers,
    }
