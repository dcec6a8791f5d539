"""The fused groups of a host program, and the data that flows between them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from anyshape.cli.explain.examination import Examination
from anyshape.host import program as host
from anyshape.host.profiling import kind_of
from anyshape.runtime.random_numbers import RandomKeys

Group = dict[str, Any]

_ORIGIN = re.compile(r"node '(.*)' \(([^()]*)\)( at .*)?", re.DOTALL)
_LONGEST_PERIOD = 128
_FEWEST_FOLDED = 6


class Groups:
    """Follows addresses through the frame: a group reads from whichever wrote its operands."""

    def __init__(self, found: Examination) -> None:
        self._found, self._program = found, found.program
        layout = self._program.layout
        self.all: list[Group] = []
        self.users: dict[int, list[int]] = {}  # by cell, the groups that touch it, in order
        self._writers: dict[int, set[int]] = {}
        names = found.module.input_names
        self._inputs = {port.cell: name for port, name in zip(layout.inputs, names, strict=True)}
        self._follow(self._program.init, "init", ())
        self._follow(self._program.main, "main", ())
        for port, name in zip(layout.outputs, found.module.output_names, strict=True):
            for writer in self._writers.get(port.cell, ()):
                self.all[writer]["outputs"].append(name)

    def _follow(self, steps: Sequence[host.Step], phase: str, inside: tuple[str, ...]) -> None:
        for step in steps:
            match step:
                case host.Launch():
                    self._launch(step, phase, inside)
                case host.CallPython(number):
                    call = self._program.layout.fallbacks[number]
                    if isinstance(call.function, RandomKeys):
                        continue
                    reads, writes = ([p.cell for p in x] for x in (call.operands, call.results))
                    node = {"name": call.name, "op": ""}
                    self._add("numpy", [node], reads, writes, phase, inside)
                case host.Move(target, source) | host.Append(target, source):
                    self._flow(source, target)
                case host.Swap(first, second):
                    self._flow(first, second)
                    self._flow(second, first)
                case host.Branch(_, then, otherwise):
                    self._follow(then, phase, (*inside, "then"))
                    self._follow(otherwise, phase, (*inside, "else"))
                case host.Repeat():
                    self._follow(step.body, phase, (*inside, "loop"))

    def _flow(self, source: int, target: int) -> None:
        self._writers.setdefault(target, set()).update(self._writers.get(source, ()))
        if source in self._inputs:
            self._inputs.setdefault(target, self._inputs[source])

    def _launch(self, launch: host.Launch, phase: str, inside: tuple[str, ...]) -> None:
        kernel, listing = self._program.kernels[launch.kernel]
        cells, writes = launch.arguments[: len(listing.buffers)], [r.cell for r in launch.results]
        nodes = [node_of(origin) for origin in launch.origins if origin]
        group = self._add(kind_of(kernel), nodes, cells, writes, phase, inside)
        group["kernel"] = launch.kernel
        for result in launch.results:
            group["results"].append(
                {
                    "type": str(result.type),
                    "shape": list(map(self._found.value_of, result.type.shape)),
                    "bytes": self._found.value_of(result.type.bytes),
                    "stored_because": result.reason,
                }
            )
        measurement = self._found.measurement
        if measurement and (row := measurement.launches.get(id(launch))):
            time = max(row["nanoseconds"], 1)
            group["profile"] = {
                "launches": row["count"],
                "ms": row["nanoseconds"] / 1e6,
                "gflops": row["operations"] / time,
                "gigabytes_per_second": row["bytes"] / time,
            }

    def _add(
        self,
        kind: str,
        nodes: list[dict[str, str]],
        reads: Sequence[int],
        writes: Sequence[int],
        phase: str,
        inside: tuple[str, ...],
    ) -> Group:
        number = len(self.all)
        group: Group = {
            "id": number,
            "phase": phase,
            "inside": list(inside),
            "kind": kind,
            "kernel": None,
            "nodes": nodes,
            "inputs": sorted({self._inputs[cell] for cell in reads if cell in self._inputs}),
            "reads": sorted({each for cell in reads for each in self._writers.get(cell, ())}),
            "results": [],
            "outputs": [],
            "profile": None,
        }
        for cell in {*reads, *writes}:
            self.users.setdefault(cell, []).append(number)
        for cell in writes:
            earlier = self._writers.get(cell, set()) if inside else set()  # a region may not run
            self._writers[cell] = earlier | {number}
        self.all.append(group)
        return group


def node_of(origin: str) -> dict[str, str]:
    parts = _ORIGIN.fullmatch(origin)
    return (
        {"name": parts[1] + (parts[3] or ""), "op": parts[2]}
        if parts
        else {"name": origin, "op": ""}
    )


def title_of(group: Group) -> str:
    """Lists the group's operators, each once."""
    return ", ".join(dict.fromkeys(n["op"] or n["name"] for n in group["nodes"])) or "a copy"


def _layer_key(group: Group) -> tuple[Any, ...]:
    """Equal for like layers, though their constants and their data-dependent sizes differ."""
    types = [re.sub(r"\bu\d+\b", "u", result["type"]) for result in group["results"]]
    return group["kind"], group["inside"], title_of(group), types


def repeats_in(groups: Iterable[Group]) -> list[dict[str, int]]:
    """Finds runs of like layers: `count` times `period` like groups, from the group `first` on."""
    listed = list(groups)
    keys = list(map(_layer_key, listed))
    repeats, start = [], 0
    while start < len(keys):
        period, count = 1, 1
        for length in range(1, min(_LONGEST_PERIOD, (len(keys) - start) // 2) + 1):
            end = start + length
            while end < len(keys) and keys[end] == keys[end - length]:
                end += 1
            times = (end - start) // length
            if times > 1 and times * length > max(period * count, _FEWEST_FOLDED - 1):
                period, count = length, times
        if count > 1:
            repeats.append({"first": listed[start]["id"], "period": period, "count": count})
        start += period * count
    return repeats
