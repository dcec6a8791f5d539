"""The profile of `anyshape bench --profile` and `anyshape explain`."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anyshape.api import Model
from anyshape.api.provider import ProgramProvider
from anyshape.api.variants import Variant
from anyshape.backends.cpu.backend import CpuBackend
from anyshape.backends.cpu.limits import Limits, measure_limits
from anyshape.cli.reporting import print_table
from anyshape.errors import Error
from anyshape.graph import Array, Module
from anyshape.host.profiling import kind_of
from anyshape.host.program import Launch, Program, Record, Timed, all_steps
from anyshape.runtime.executable import Executable
from anyshape.runtime.system.cores import default_threads

_CALLS = 5
_LISTED_NODES = 3


class Probe(NamedTuple):
    """A timed launch, whose `Record` starts at `cell`."""

    cell: int
    launch: Launch
    kind: str


class Probed(NamedTuple):
    module: Module
    program: Program  # without its timers
    probes: list[Probe]
    executable: Executable


class ProfiledModel(Model):
    """Compiles a model again with timers, since those would slow down a benchmark."""

    def __init__(self, provider: ProgramProvider, threads: int | None) -> None:
        if not isinstance(provider.backend, CpuBackend):
            raise Error(f"only CPU targets can be profiled, not '{provider.backend.name}'")
        afresh = provider.with_options(profile=True)
        self._stages: dict[str, Any] = {}
        self._probed: dict[Variant, Probed] = {}
        afresh.observer = self._stages.__setitem__
        super().__init__(afresh, provider.backend, threads or default_threads())

    def _program(self, variant: Variant) -> Any:
        compiled = super()._program(variant)
        if compiled and variant not in self._probed:
            assert isinstance(compiled.executable, Executable)
            module, program, timed = (self._stages[s] for s in ("imported", "host", "timers"))
            probes = [
                Probe(step.record, step.launch, kind_of(timed.kernels[step.launch.kernel][0]))
                for step in all_steps(timed.main)
                if isinstance(step, Timed)
            ]
            self._probed[variant] = Probed(module, program, probes, compiled.executable)
        return compiled

    @property
    def latest(self) -> Probed:
        return next(reversed(self._probed.values()))

    def limits(self) -> Limits:
        return measure_limits(self._backend.target, self._threads)

    def _records(self) -> tuple[list[Probe], Array]:
        probes, rows = [], []
        for each in self._probed.values():
            frame = each.executable.last_frame
            probes += each.probes
            rows += [frame[p.cell : p.cell + len(Record)] for p in each.probes]
        return probes, np.array(rows, np.int64).reshape(-1, len(Record))

    def _calls(self, feed: Mapping[str, Any]) -> tuple[list[Probe], Array, Array]:
        """Makes a few calls. Returns each launch's records, and the time outside launches."""
        self(feed)
        calls, outside = [], []
        for _ in range(_CALLS):
            probes, before = self._records()
            began = time.perf_counter_ns()
            self(feed)
            length = time.perf_counter_ns() - began
            after = self._records()[1]
            calls.append(after - before)
            calls[-1][:, Record.START] = after[:, Record.START]
            outside.append(length - calls[-1][:, Record.NANOSECONDS].sum())
        return probes, np.array(calls), np.array(outside)

    def launches(self, feed: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Lists the launches of a median call. A launch inside a loop is summed over it."""
        probes, calls, _ = self._calls(feed)
        call = sorted(calls, key=lambda records: records[:, Record.NANOSECONDS].sum())[_CALLS // 2]
        return [
            {"kernel": p.launch.kernel, "kind": p.kind, "nodes": p.launch.origins, **row}
            for p, row in _that_ran(probes, call)
        ]

    def medians(self, feed: Mapping[str, Any]) -> tuple[list[tuple[Probe, dict[str, int]]], int]:
        """Takes each launch's median on its own, so that an interruption blames no kernel."""
        probes, calls, outside = self._calls(feed)
        return _that_ran(probes, np.sort(calls, axis=0)[_CALLS // 2]), int(np.median(outside))


def _that_ran(probes: Sequence[Probe], records: Array) -> list[tuple[Probe, dict[str, int]]]:
    return [
        (probe, {field.name.lower(): record[field] for field in Record})
        for probe, record in zip(probes, records.tolist(), strict=True)
        if record[Record.COUNT]
    ]


def by_kernel(launches: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Layers that share code are one row, with the nodes of the first. The slowest comes first."""
    groups: dict[int, list[Mapping[str, Any]]] = {}
    for launch in launches:
        groups.setdefault(launch["kernel"], []).append(launch)
    rows = []
    for group in groups.values():
        count, spent, operations, moved = (
            sum(x[key] for x in group) for key in ("count", "nanoseconds", "operations", "bytes")
        )
        rates = {
            "gflops": operations / max(spent, 1),
            "gigabytes_per_second": moved / max(spent, 1),
        }
        rows.append(
            {
                "kind": group[0]["kind"],
                "launches": count,
                "ms": spent / 1e6,
                **rates,
                "nodes": group[0]["nodes"],
            }
        )
    return sorted(rows, key=lambda row: -row["ms"])


def print_profile(rows: Sequence[Mapping[str, Any]], limits: Limits) -> None:
    whole = sum(row["ms"] for row in rows) or 1

    def cells(row: Mapping[str, Any]) -> list[Any]:
        nodes = [node.removeprefix("node ") for node in row["nodes"]]
        if len(nodes) > _LISTED_NODES:
            nodes[_LISTED_NODES - 1 : -1] = [f"{len(nodes) - _LISTED_NODES} more"]
        rates = (
            f"{row[key]:.1f} ({row[key] / limit:.0%})" for key, limit in limits._asdict().items()
        )
        return [
            row["kind"],
            row["launches"],
            row["ms"],
            f"{row['ms'] / whole:.0%}",
            *rates,
            ", ".join(nodes),
        ]

    headers = [f"GFLOP/s (of {limits.gflops:.0f})", f"GB/s (of {limits.gigabytes_per_second:.0f})"]
    print_table(["kind", "launches", "ms", "share", *headers, "nodes"], map(cells, rows))


def write_trace(path: Path, runs: Sequence[Sequence[Mapping[str, Any]]]) -> None:
    """Writes Chrome's trace format, with one track for each run."""
    events = []
    for track, launches in enumerate(runs):
        origin = min((launch["start"] for launch in launches), default=0)
        for launch in launches:
            times = {
                "ts": (launch["start"] - origin) / 1e3,
                "dur": launch["nanoseconds"] / launch["count"] / 1e3,
            }
            name = f"{launch['kind']} {launch['kernel']}"
            events.append(
                {"name": name, "ph": "X", "pid": 0, "tid": track, **times, "args": launch}
            )
    path.write_text(json.dumps({"traceEvents": events}))
