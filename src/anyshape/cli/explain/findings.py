"""Reads a profile against the machine's limits, and says in words where the time goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape.cli.explain.examination import Measurement
from anyshape.cli.explain.groups import Group

_NEAR_A_LIMIT = 0.5
_SHORTEST_BUSY_MS = 0.005  # a shorter launch is mostly its own overhead
_NOTABLE_SHARE = 0.05
_LARGE_SHARE = 0.15
# The kinds of kernel whose work is in loops of their own, which no count of operations sees.
_UNCOUNTED = ("forest", "fourier", "sort", "suppression", "task")


def profile_of(groups: Sequence[Group], measurement: Measurement) -> dict[str, Any]:
    """Groups that share code are one row. The slowest comes first."""
    alike: dict[int, list[Group]] = {}
    for group in groups:
        if group["profile"]:
            alike.setdefault(group["kernel"], []).append(group)
    whole = sum(group["profile"]["ms"] for each in alike.values() for group in each)
    limits = measurement.limits._asdict()
    rows = []
    for kernel, sharing in alike.items():
        records = [group["profile"] for group in sharing]
        ms, launches = (sum(record[key] for record in records) for key in ("ms", "launches"))
        rates = {key: sum(r[key] * r["ms"] for r in records) / (ms or 1) for key in limits}
        if ms / launches < _SHORTEST_BUSY_MS:
            bound = "overhead"
        elif sharing[0]["kind"] in _UNCOUNTED:
            bound = "unknown"
        else:
            use, bound = max(
                (rates["gflops"] / limits["gflops"], "arithmetic"),
                (rates["gigabytes_per_second"] / limits["gigabytes_per_second"], "memory"),
            )
            bound = bound if use >= _NEAR_A_LIMIT else "neither"
        figures = {"launches": launches, "ms": ms, "share": ms / (whole or 1), **rates}
        rows.append({"kernel": kernel, "group": sharing[0]["id"], **figures, "bound": bound})
    return {
        "call_ms": measurement.call_ms,
        "kernel_ms": whole,
        "threads": measurement.threads,
        "limits": limits,
        "kernels": sorted(rows, key=lambda row: -row["ms"]),
    }


_VERDICTS = {
    "arithmetic": "is arithmetic, at {gflops:.0%} of this machine's limit. Fewer operations, "
    "8-bit products or more cores would help most.",
    "memory": "is spent moving data, at {gigabytes_per_second:.0%} of the speed of memory. "
    "Narrower types would help most, or a larger batch where the data are weights.",
    "overhead": "is in kernels of a few microseconds each. Larger inputs would cost little more.",
}


def findings_of(groups: Sequence[Group], profile: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Each is a sentence, with the group that it is about if there is one."""
    findings: list[tuple[float, str, int | None]] = []
    if fallbacks := [group for group in groups if group["kind"] == "numpy"]:
        names = ", ".join(f"'{group['nodes'][0]['name']}'" for group in fallbacks)
        text = f"NumPy runs {names}, on one core and on copies of the operands."
        findings.append((2, text, fallbacks[0]["id"]))
    if profile:
        outside = 1 - profile["kernel_ms"] / profile["call_ms"]
        if outside >= 2 * _LARGE_SHARE:
            where = (
                "NumPy" if fallbacks else "checking the inputs, planning and handing over results"
            )
            findings.append(
                (1 + outside, f"{outside:.0%} of a call is outside kernels, in {where}.", None)
            )
        rows = profile["kernels"]
        for bound, verdict in _VERDICTS.items():
            bounded = [row for row in rows if row["bound"] == bound]
            if (share := sum(row["share"] for row in bounded)) >= _LARGE_SHARE:
                uses = {
                    key: sum(row[key] * row["share"] for row in bounded) / share / limit
                    for key, limit in profile["limits"].items()
                }
                text = f"{share:.0%} of the kernels' time {verdict.format(**uses)}"
                findings.append((share, text, bounded[0]["group"]))
        for row in rows:
            if row["share"] >= _NOTABLE_SHARE and row["bound"] not in _VERDICTS:
                text = _slow_kernel(row, groups[row["group"]], profile["limits"])
                findings.append((row["share"], text, row["group"]))
    findings.sort(key=lambda finding: -finding[0])
    return [{"text": text, "group": group} for _, text, group in findings]


def _slow_kernel(row: dict[str, Any], group: Group, limits: dict[str, float]) -> str:
    text = f"{row['share']:.0%} of the kernels' time is in group {group['id']} ({group['title']})"
    if row["launches"] > 1:
        text += f" and its like, {row['launches']} launches"
    if row["bound"] == "unknown":
        return f"{text}."
    arithmetic, memory = (row[key] / limit for key, limit in limits.items())
    return f"{text}, at only {arithmetic:.0%} of the arithmetic limit and {memory:.0%} of memory's."
