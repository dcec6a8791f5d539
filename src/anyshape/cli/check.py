"""anyshape check"""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import anyshape
from anyshape.cli import feeds, options
from anyshape.cli.measuring import interpreted, output_errors
from anyshape.cli.reporting import finite, print_json, print_table, say

if TYPE_CHECKING:
    import onnx

    from anyshape.api import Model
    from anyshape.frontends.onnx import OnnxSource

Tolerance = Annotated[
    float | None,
    typer.Option(
        min=0, help="The largest relative L2 error that passes. The default suits the precision."
    ),
]
_TOLERANCES = {"full": 1e-4, "half": 3e-3, "int8": 0.06, "int4": 0.4}


def check(
    source: options.Source,
    files: options.InputFiles = None,
    sizes: options.Sizes = None,
    tolerance: Tolerance = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    target: options.Target = "cpu",
    precision: options.Precision = "full",
    as_json: options.AsJson = False,
) -> None:
    """Compare the native code with the NumPy interpreter, and name the first node that differs.

    With --precision, compare that with full precision, and name the layers with the most error.
    """
    from anyshape.api.entry import open_provider
    from anyshape.cli.rounding import check_rounding
    from anyshape.compiler import Options, checked_precision
    from anyshape.frontends.onnx import OnnxSource
    from anyshape.runtime.system.cores import thread_count

    wanted, default = feeds.parse_sizes(sizes), _TOLERANCES[checked_precision(precision)]
    tolerance = default if tolerance is None else tolerance
    if precision != "full":
        provider = open_provider(source, target, Options())
        call = feeds.prepare(files, provider, wanted, seed)
        agrees = check_rounding(
            provider, call, precision, tolerance, thread_count(threads), as_json
        )
        raise typer.Exit(0 if agrees else 1)
    opened = OnnxSource(source)
    model = anyshape.compile(source, target=target, threads=threads)
    call = feeds.prepare(files, model, wanted, seed)
    with call.advising():
        errors = _errors(model, opened, call.feed)
    agrees = max(errors.values()) <= tolerance
    culprit = None if agrees else _first_difference(opened, call.feed, tolerance, target, threads)
    if as_json:
        outputs = {name: finite(error) for name, error in errors.items()}
        print_json({"agrees": agrees, "sizes": call.sizes, "errors": outputs, "first": culprit})
    else:
        print_table(["output", "relative error"], errors.items())
        if culprit:
            say("\nThe first difference is at {node}, in {tensor!r}.".format(**culprit))
        else:
            print(f"\nThe native code {'agrees' if agrees else 'differs'} at {tolerance:g}.")
    raise typer.Exit(0 if agrees else 1)


def _errors(model: Model, source: OnnxSource, feed: feeds.Feed) -> dict[str, float]:
    got = model(feed)
    if not model._marshaller:
        return output_errors(got, interpreted(source, feed))
    want = model._marshaller.run(lambda parts: [*interpreted(source, dict(parts)).values()], feed)
    return output_errors(got, dict(zip(got, want, strict=True)))


def _first_difference(
    source: OnnxSource, feed: feeds.Feed, tolerance: float, target: str, threads: int | None
) -> dict[str, Any] | None:
    """Bisects for the shortest beginning of the graph that comes out wrong.

    Making every tensor an output instead would undo the fusions, and hide their faults.
    """
    import onnx

    from anyshape.frontends.onnx import OnnxSource
    from anyshape.frontends.onnx.ordering import describe, topological_sort

    _, graph, weights = source.archive()  # so that no part copies the weights
    whole = onnx.ModelProto.FromString(graph)
    nodes = topological_sort(whole.graph.node, ())

    @functools.cache
    def wrong_tensor(last: int) -> str | None:
        part = OnnxSource(_beginning(whole, nodes, last), weights.__getitem__)
        model = anyshape.compile(part, target=target, threads=threads)
        errors = _errors(model, part, feed)
        return next((name for name, error in reversed(errors.items()) if error > tolerance), None)

    first = bisect.bisect(range(len(nodes)), False, key=lambda last: bool(wrong_tensor(last)))
    if first == len(nodes):
        return None
    return {"node": describe(nodes[first]), "tensor": wrong_tensor(first)}


def _beginning(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], last: int
) -> onnx.ModelProto:
    """The nodes up to `last`. Its outputs are that node's, and all that the rest would need."""
    import onnx

    from anyshape.frontends.onnx.ordering import names_read

    needed = {name for node in nodes[last + 1 :] for name in names_read(node)}
    needed.update(nodes[last].output, (info.name for info in model.graph.output))
    outputs = [name for node in nodes[: last + 1] for name in node.output if name in needed]
    part = onnx.ModelProto()
    part.CopyFrom(model)
    del part.graph.node[:], part.graph.output[:]
    part.graph.node.extend(nodes[: last + 1])
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs if name)
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        # Strings, sequences and maps can be outputs only if they are declared as such.
        part = onnx.shape_inference.infer_shapes(part)
    return part
