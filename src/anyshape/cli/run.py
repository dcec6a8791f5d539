"""anyshape run"""

from __future__ import annotations

import time
import urllib.parse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from anyshape.cli import composites, feeds, options
from anyshape.cli.measuring import compilation_report, compilation_summary, compile_timed
from anyshape.cli.reporting import finite, print_json, print_table
from anyshape.errors import Error
from anyshape.graph import Array


def run(
    source: options.Source,
    files: options.InputFiles = None,
    sizes: options.Sizes = None,
    output: options.OutputFile = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    precision: options.Precision = "full",
    as_json: options.AsJson = False,
) -> None:
    """Compile a model and run it once. -o saves the outputs as .npz, or a single one as .npy."""
    options.check_output(output, source)
    wanted = feeds.parse_sizes(sizes)
    model, seconds = compile_timed(source, target, threads, precision)
    call = feeds.prepare(files, model, wanted, seed)
    began = time.perf_counter()
    with call.advising():
        results = model(call.feed)
    milliseconds = 1e3 * (time.perf_counter() - began)
    results = composites.as_arrays(results)
    if output:
        _save(results, output)
    inputs = [_summary(name, array) for name, array in composites.as_arrays(call.feed).items()]
    drawn = composites.as_arrays({name: call.feed[name] for name in call.drawn})
    outputs = [_summary(name, array) for name, array in results.items()]
    if as_json:
        report = {"sizes": call.sizes, "inputs": inputs, "outputs": outputs, "run_ms": milliseconds}
        print_json(compilation_report(model, seconds) | report)
        return
    rows = [["random" if x["name"] in drawn else "given", *x.values()] for x in inputs]
    headers = ["", "name", "dtype", "shape", "min", "mean", "max"]
    print_table(headers, [*rows, *(["output", *y.values()] for y in outputs)])
    print(f"\n{compilation_summary(model, seconds)} The first call took {milliseconds:.2f} ms.")


def _summary(name: str, array: Array) -> dict[str, Any]:
    is_text = array.dtype.kind in "SU"
    numbers = np.empty(0) if is_text else array.astype(np.float64)
    with np.errstate(all="ignore"):
        figures = {
            statistic.__name__: finite(float(statistic(numbers))) if numbers.size else None
            for statistic in (np.min, np.mean, np.max)
        }
    dtype = "string" if is_text else str(array.dtype)
    return {"name": name, "dtype": dtype, "shape": list(array.shape), **figures}


def _save(results: feeds.Feed, path: Path) -> None:
    if path.suffix == ".npy":
        if len(results) != 1:
            raise Error(f"an .npy file holds one array, and there are {len(results)}: use .npz")
        np.save(path, feeds.storable(next(iter(results.values()))))
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take some names as its options
        for name, array in results.items():
            with archive.open(f"{_member(name)}.npy", "w", force_zip64=True) as file:
                np.save(file, feeds.storable(array))


def _member(name: str) -> str:
    """An output's name, unless that would lead out of the folder where the file is unpacked."""
    is_plain = name.isprintable() and "\\" not in name and ".." not in name.split("/")
    return name if is_plain else urllib.parse.quote(name, safe="")
