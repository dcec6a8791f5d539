"""anyshape bench"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from anyshape.cli import feeds, options
from anyshape.cli.measuring import (
    compilation_report,
    compilation_summary,
    compile_timed,
    milliseconds_of_calls,
)
from anyshape.cli.reporting import print_json, print_table


def bench(
    source: options.Source,
    files: options.InputFiles = None,
    sizes: options.Sizes = None,
    duration: Annotated[float, Option(min=0, max=3600, help="Seconds for each row.")] = 2.0,
    profile: Annotated[bool, Option("--profile", help="Also time each kernel.")] = False,
    trace: Annotated[Path | None, Option(help="Write the profile as a Chrome trace.")] = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    precision: options.Precision = "full",
    as_json: options.AsJson = False,
) -> None:
    """Compile a model once and time it. Each --size is a row: -s batch=1,seq=8 -s batch=4,seq=64"""
    cases = [feeds.parse_sizes([text]) for text in sizes or []] or [{}]
    model, seconds = compile_timed(source, target, threads, precision)
    rows: list[dict[str, Any]] = []
    used: list[feeds.Feed] = []
    for wanted in cases:
        call = feeds.prepare(files, model.inputs, wanted, seed)
        with call.advising():
            times = milliseconds_of_calls(functools.partial(model, call.feed), duration)
        best, median, slow = np.percentile(times, [0, 50, 90]).tolist()
        figures = {"median_ms": median, "best_ms": best, "p90_ms": slow, "calls": len(times)}
        rows.append({"sizes": call.sizes, **figures})
        used.append(call.feed)
    report = compilation_report(model, seconds) | {"runs": rows}
    if not as_json:
        headers = ["sizes", "median ms", "best ms", "p90 ms", "calls"]
        print_table(headers, ([*row.values()] for row in rows))
        print(f"\n{compilation_summary(model, seconds)}")
    if profile or trace:
        from anyshape.cli import profiling

        provider = model._provider
        del model  # so that the weights are not held twice
        profiled = profiling.ProfiledModel(provider, threads)
        runs, limits = [profiled.launches(feed) for feed in used], profiled.limits()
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
