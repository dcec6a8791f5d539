"""anyshape bench"""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Option

from anyshape.cli import feeds, options, peers
from anyshape.cli.measuring import (
    compilation_report,
    compilation_summary,
    compile_timed,
    milliseconds_of_calls,
)
from anyshape.cli.reporting import finite, print_json, print_table

if TYPE_CHECKING:
    from anyshape.api import Model


def bench(
    source: options.Source,
    files: options.InputFiles = None,
    sizes: options.Sizes = None,
    duration: Annotated[float, Option(min=0, max=3600, help="Seconds for each row.")] = 2.0,
    against: Annotated[
        peers.Engine | None, Option(help="Also time this engine, and compare the results.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Also time each kernel.")] = False,
    trace: Annotated[Path | None, Option(help="Write the profile as a Chrome trace.")] = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    precision: options.Precision = "full",
    as_json: options.AsJson = False,
) -> None:
    """Compile a model once and time it. Each --size is a row: -s batch=1,seq=8 -s batch=4,seq=64"""
    options.check_output(trace, source)
    cases = [feeds.parse_sizes([text]) for text in sizes or []] or [{}]
    if against:
        peers.check_comparable(against, source, target)
    model, seconds = compile_timed(source, target, threads, precision)
    calls = [feeds.prepare(files, model, wanted, seed) for wanted in cases]
    with contextlib.ExitStack() as stack:
        peer = None
        if against:
            path = model._source.path  # type: ignore[attr-defined]
            peer = stack.enter_context(peers.Peer(against, str(path), model._threads))
        rows = [_timed(model, call, duration, peer) for call in calls]
    report = compilation_report(model, seconds) | {"runs": rows}
    if against:
        report["against"] = against
    if not as_json:
        _print_rows(rows, against)
        print(f"\n{compilation_summary(model, seconds)}")
    for row in rows:
        if row.get("error"):
            row["error"] = finite(row["error"])
    if profile or trace:
        from anyshape.cli import profiling

        provider = model._provider
        del model  # so that the weights are not held twice
        profiled = profiling.ProfiledModel(provider, threads)
        runs, limits = [profiled.launches(call.feed) for call in calls], profiled.limits()
        report["limits"] = limits._asdict()
        for row, launches in zip(rows, runs, strict=True):
            row["profile"] = profiling.by_kernel(launches)
            if not as_json:
                print("\n" + ", ".join(f"{name}={size}" for name, size in row["sizes"].items()))
                profiling.print_profile(row["profile"], limits)
        if trace:
            profiling.write_trace(trace, runs)
    if as_json:
        print_json(report)


def _timed(
    model: Model, call: feeds.Call, duration: float, peer: peers.Peer | None
) -> dict[str, Any]:
    run = functools.partial(model, call.feed)
    comparison: dict[str, Any] = {}
    with call.advising():
        if peer:
            outputs = run()
            # The model converts inputs where nothing is lost, and the peer would refuse them.
            feed = {
                name: x.astype(model._declared[name].dtype) if isinstance(x, np.ndarray) else x
                for name, x in call.feed.items()
            }
            error = peer.error_of(outputs, feed)
            times, peer_times = peer.race(run, feed, duration)
            theirs, ours = np.median(peer_times).item(), np.median(times).item()
            comparison = {"peer_median_ms": theirs, "speedup": theirs / ours, "error": error}
        else:
            times = milliseconds_of_calls(run, duration)
    best, median, slow = np.percentile(times, [0, 50, 90]).tolist()
    figures = {"median_ms": median, "best_ms": best, "p90_ms": slow, "calls": len(times)}
    return {"sizes": call.sizes, **figures, **comparison}


def _print_rows(rows: list[dict[str, Any]], against: peers.Engine | None) -> None:
    if not against:
        headers = ["sizes", "median ms", "best ms", "p90 ms", "calls"]
        print_table(headers, ([*row.values()] for row in rows))
        return
    print_table(
        ["sizes", "anyshape ms", f"{against} ms", "speed-up", "error"],
        (
            [x["sizes"], x["median_ms"], x["peer_median_ms"], f"{x['speedup']:.2f}x", x["error"]]
            for x in rows
        ),
    )
