"""`anyshape check --precision`: the error of a lower precision, and the layers that cause it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anyshape.api import Model
from anyshape.api.provider import ProgramProvider
from anyshape.cli.composites import as_arrays
from anyshape.cli.feeds import Call, Feed
from anyshape.cli.measuring import output_errors, relative_error
from anyshape.cli.reporting import finite, print_json, print_table
from anyshape.graph import TensorType, Value
from anyshape.graph.dtypes import BOOL, is_float
from anyshape.primitives import GraphBuilder
from anyshape.primitives.control import Fallback

_MOST_LAYERS = 8


def _model_with(provider: ProgramProvider, threads: int, **options: Any) -> Model:
    return Model(provider.with_options(**options), provider.backend, threads)


def _worst_layers(
    provider: ProgramProvider, threads: int, precision: str, feed: Feed
) -> list[dict[str, Any]]:
    """Rounds one layer at a time. Their errors are independent, so the squares add up."""
    layers: dict[str, None] = {}
    rounded_now: list[str] = []

    def switch(b: GraphBuilder, rounded: Value, exact: Value) -> Value:
        layer = b.facts.origin
        layers[layer] = None
        ask = Fallback((TensorType(BOOL, ()),), (), layer, lambda: [np.array(layer in rounded_now)])
        return b.where(b.emit_control(ask)[0], rounded, exact)

    model = _model_with(provider, threads, precision=precision, probe=switch)
    exact, errors = as_arrays(model(feed)), {}
    for layer in list(layers):
        rounded_now[:] = [layer]
        got = as_arrays(model(feed))
        outputs = [(got[n], y) for n, y in exact.items() if n in got and is_float(y.dtype)]
        errors[layer] = max((relative_error(*pair) for pair in outputs), default=0)
    whole = sum(error**2 for error in errors.values() if math.isfinite(error)) or 1
    return [
        {"nodes": layer.splitlines(), "error": error, "share": min(error**2 / whole, 1)}
        for layer, error in sorted(errors.items(), key=lambda item: -item[1])[:_MOST_LAYERS]
        if error
    ]


def check_rounding(
    provider: ProgramProvider,
    call: Call,
    precision: str,
    tolerance: float,
    threads: int,
    as_json: bool,
) -> bool:
    """Prints the report, and returns whether every output is within `tolerance`."""
    with call.advising():
        got, want = (
            _model_with(provider, threads, precision=each)(call.feed)
            for each in (precision, "full")
        )
    errors = output_errors(got, want)
    agrees, layers = max(errors.values()) <= tolerance, []
    if not provider.backend.target.device:
        layers = _worst_layers(provider, threads, precision, call.feed)
    if as_json:
        outputs = {name: finite(error) for name, error in errors.items()}
        layers = [layer | {"error": finite(layer["error"])} for layer in layers]
        print_json({"agrees": agrees, "sizes": call.sizes, "errors": outputs, "layers": layers})
        return agrees
    print_table(["output", "relative error"], errors.items())
    if layers:
        print()
        rows = (
            [error, f"{share:.0%}", first + f" and {len(merged)} beside it" * bool(merged)]
            for (first, *merged), error, share in map(dict.values, layers)
        )
        print_table(["its error", "share", "layer"], rows)
    verdict = "within" if agrees else "not within"
    print(f"\nAt {precision}, the outputs are {verdict} {tolerance:g} of full precision's.")
    if call.drawn:
        print("Some inputs were random: give real ones with --input.")
    return agrees
