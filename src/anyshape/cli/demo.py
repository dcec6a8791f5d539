"""anyshape demo"""

from __future__ import annotations

import functools
import statistics
from typing import Any

import numpy as np
import typer

from anyshape.cli import options
from anyshape.cli.measuring import (
    compilation_report,
    compilation_summary,
    compile_timed,
    interpreted,
    milliseconds_of_calls,
    relative_error,
)
from anyshape.cli.reporting import finite, print_json, print_table

_SHAPES = ((1, 1), (1, 7), (3, 37), (8, 64), (1, 509), (0, 16))
_TOLERANCE = 1e-4
_SECONDS_PER_SHAPE = 0.15


def demo(
    threads: options.Threads = None, target: options.Target = "cpu", as_json: options.AsJson = False
) -> None:
    """Compile a small built-in transformer once, then run, check and time it at several shapes."""
    from anyshape.cli.transformer import LAYERS, VOCABULARY, build_transformer
    from anyshape.frontends.onnx import OnnxSource

    proto = build_transformer()
    model, seconds = compile_timed(proto, target, threads)
    generator = np.random.default_rng(0)
    rows: list[dict[str, Any]] = []
    for batch, seq in _SHAPES:
        lengths = generator.integers(1, seq + 1, (batch, 1))
        feed = {
            "input_ids": generator.integers(VOCABULARY, size=(batch, seq)),
            "attention_mask": (np.arange(seq) < lengths).astype(np.int64),
        }
        times = milliseconds_of_calls(functools.partial(model, feed), _SECONDS_PER_SHAPE)
        hidden = model(feed)["hidden"]
        error = relative_error(hidden, interpreted(OnnxSource(proto), feed)["hidden"])
        figures = {"median_ms": statistics.median(times), "error": finite(error)}
        rows.append({"batch": batch, "seq": seq, "output": list(hidden.shape), **figures})
    agrees = all(row["error"] is not None and row["error"] <= _TOLERANCE for row in rows)
    if as_json:
        report = {"constraints": model.constraints, "runs": rows, "agrees": agrees}
        print_json(compilation_report(model, seconds) | report)
    else:
        print(f"A transformer encoder of {LAYERS} layers and {len(proto.graph.node)} ONNX nodes:")
        for each in (*model.inputs, *model.outputs):
            print(f"  {each.name}: {each.dtype}[{', '.join(map(str, each.shape))}]")
        print(f"  derived constraints: {', '.join(model.constraints)}\n")
        headers = ["batch", "seq", "output", "median ms", "error against NumPy"]
        print_table(headers, ([*row.values()] for row in rows))
        verdict = "Every result agrees" if agrees else "Some results DO NOT agree"
        print(f"\n{compilation_summary(model, seconds)} {verdict} with the NumPy interpreter.")
    raise typer.Exit(0 if agrees else 1)
