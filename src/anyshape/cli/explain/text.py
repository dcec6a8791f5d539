"""An explanation for the terminal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anyshape.cli.explain.groups import Group
from anyshape.cli.reporting import print_table
from anyshape.errors import printable

_MOST_KERNELS = 12
_MOST_STEPS = 24
_MOST_PLACES = 12
_MOST_GUARDS = 24


def print_explanation(report: Mapping[str, Any]) -> None:
    sizes = ", ".join(f"{name}={size}" for name, size in report["sizes"].items())
    _say(f"{report['model']} for {report['target']}{' at ' + sizes if sizes else ''}")
    if report["findings"]:
        _heading("Findings")
        for finding in report["findings"]:
            _say(f"- {finding['text']}")
    if report["profile"]:
        _print_profile(report["profile"], report["groups"])
    _print_groups(report)
    _print_guards(report["guards"])
    _print_memory(report["memory"])
    for name, lines in report["host"].items():
        _heading(f"Host program: {name}")
        for line in lines[:_MOST_STEPS] or ["nothing"]:
            _say(f"  {line}")
        _say_rest(len(lines) - _MOST_STEPS, "lines", "--ir host")


def _say(line: str) -> None:
    print(printable(line))


def _heading(title: str) -> None:
    print(f"\n{title}\n{'-' * len(title)}")


def _say_rest(count: int, things: str, option: str = "--json") -> None:
    if count > 0:
        print(f"  and {count} more {things}: see {option}")


def _print_profile(profile: Mapping[str, Any], groups: list[Group]) -> None:
    _heading(f"Profile: {profile['call_ms']:.3g} ms a call, threads={profile['threads']}")
    limits, rows = profile["limits"], profile["kernels"]
    print_table(
        ["group", "launches", "ms", "share", "GFLOP/s", "GB/s", "bound by", "operators"],
        (
            [
                *(row[key] for key in ("group", "launches", "ms")),
                f"{row['share']:.0%}",
                *(f"{row[key]:.1f} ({row[key] / limit:.0%})" for key, limit in limits.items()),
                row["bound"],
                groups[row["group"]]["title"],
            ]
            for row in rows[:_MOST_KERNELS]
        ),
    )
    _say_rest(len(rows) - _MOST_KERNELS, "kernels")


def _print_groups(report: Mapping[str, Any]) -> None:
    groups = [group for group in report["groups"] if group["phase"] == "main"]
    once = len(report["groups"]) - len(groups)
    _heading(f"Fused groups: {len(groups)} in each call, {once} once in init")
    repeats = {repeat["first"]: repeat for repeat in report["repeats"]}
    position = 0
    while position < len(groups):
        repeat = repeats.get(groups[position]["id"], {"period": 1, "count": 1})
        period, count = repeat["period"], repeat["count"]
        if count > 1:
            print(f"{count} times, of which this is the first:")
        for group in groups[position : position + period]:
            _print_group(group, once, "  " * (len(group["inside"]) + (count > 1)))
        position += period * count


def _print_group(group: Group, first_of_main: int, indent: str) -> None:
    read = [*group["inputs"], *(f"#{each}" for each in group["reads"] if each >= first_of_main)]
    place = f" in {'/'.join(group['inside'])}" if group["inside"] else ""
    time = f", {group['profile']['ms']:.3g} ms" if group["profile"] else ""
    _say(f"{indent}#{group['id']} {group['kind']}({', '.join(read)}){place}{time}")
    nodes = (f"{n['name']} ({n['op']})" if n["op"] else n["name"] for n in group["nodes"])
    _say(f"{indent}    nodes: {', '.join(nodes) or 'none'}")
    for result in group["results"]:
        _say(f"{indent}    {result['type']} is not fused further: {result['stored_because']}")


def _print_guards(guards: list[dict[str, str]]) -> None:
    _heading(f"Guards: {len(guards)}")
    if guards:
        print_table(list(guards[0]), ([*guard.values()] for guard in guards[:_MOST_GUARDS]))
        _say_rest(len(guards) - _MOST_GUARDS, "guards")


def _print_memory(memory: Mapping[str, Any]) -> None:
    _heading("Memory plan")
    about = "about " if memory["is_estimate"] else ""
    print(
        f"Weights take {memory['weight_bytes']:,} bytes. {len(memory['buffers'])} buffers of "
        f"{about}{memory['unshared_bytes']:,} bytes share {about}{memory['arena_bytes']:,}."
    )
    places: dict[tuple[int, int, str], list[int]] = {}
    for buffer in memory["buffers"]:
        key = buffer["offset"], buffer["bytes"], buffer["size"]
        places.setdefault(key, []).append(buffer["first"])
    if places:
        largest = sorted(places, key=lambda place: -place[1])[:_MOST_PLACES]
        rows = ([*place, len(places[place]), min(places[place])] for place in sorted(largest))
        print_table(["offset", "bytes", "size", "buffers", "first group"], rows)
        _say_rest(len(places) - _MOST_PLACES, "places")
