"""anyshape shapes"""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from anyshape.cli import options
from anyshape.cli.reporting import print_json, print_table, warn
from anyshape.dims import Facts, Size

if TYPE_CHECKING:
    import onnx

    from anyshape.frontends.onnx import OnnxSource
    from anyshape.graph import Module, TensorType, Value

_MOST_UNASKED_TENSORS = 40  # more would push the summary off the screen


def shapes(
    source: options.Source,
    output: options.OutputFile = None,
    lists_all: Annotated[bool, Option("--all", help="List every tensor of a large model.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Print the symbolic shapes and the constraints. -o saves the model with these shapes."""
    from anyshape.frontends.onnx import OnnxSource
    from anyshape.frontends.onnx.inference import annotate, conversions_of, written

    opened = OnnxSource(source)
    model = opened.load()
    conversions = conversions_of(opened)
    conversion = conversions[0]
    if output:
        _save(annotate(model, conversions), output, opened.path)
    facts = conversion.module.graph.facts
    makers = dict.fromkeys(conversion.module.input_names, "input")
    makers.update((name, node.op_type) for node in model.graph.node for name in node.output)
    tensors: list[dict[str, Any]] = [
        {
            "name": name,
            "op": makers[name],
            "dtype": str(value.dtype),
            "shape": [written(facts.simplify(size)) for size in value.shape],
            "range": [_range(facts, size) for size in value.shape],
        }
        for name, value in conversion.values.items()
        if name in makers
    ]
    reasons: dict[str, str] = {}
    for guard in facts.guards:
        if guard.condition in facts.constraints or guard.choice:
            reasons.setdefault(str(guard.condition), f"{guard.origin}: {guard.reason}")
    if as_json:
        constraints = [{"condition": text, "reason": reason} for text, reason in reasons.items()]
        print_json({"tensors": tensors, "constraints": constraints})
        return
    for tensor in tensors:
        tensor["range"] = [_range_text(*bounds) for bounds in tensor["range"]]
    print_table(["", "name", "dtype", "shape", "range"], _interface(opened, conversion.module))
    print()
    if reasons:
        print_table(["constraint", "reason"], reasons.items())
    else:
        print("No constraints.")
    print()
    if lists_all or len(tensors) <= _MOST_UNASKED_TENSORS:
        print_table(["tensor", "op", "dtype", "shape", "range"], ([*x.values()] for x in tensors))
    else:
        print(f"--all lists all {len(tensors):,} tensors.")


def _interface(source: OnnxSource, module: Module) -> Iterator[list[Any]]:
    """A row for each input and output. Sequences and maps have a type, and no shape."""
    facts = module.graph.facts
    sides: dict[str, Iterator[tuple[str, TensorType | Value]]] = {
        "input": zip(module.input_names, module.input_types, strict=True),
        "output": zip(module.output_names, module.graph.outputs, strict=True),
    }
    for side, tensors in sides.items():
        declared = source.description[f"{side}s"]
        for name, tensor in (pair for pair in tensors if pair[0] in declared):
            kind = declared[name][0]
            if kind.startswith(("seq", "map")):
                yield [side, name, kind, None, None]
                continue
            dtype = "string" if kind == "tensor(string)" else tensor.dtype
            shape = [facts.simplify(size) for size in tensor.shape]
            yield [side, name, dtype, shape, [_range_text(*_range(facts, size)) for size in shape]]


def _range(facts: Facts, size: Size) -> tuple[int, int | None]:
    lowest, highest = facts.interval(size)
    return int(max(lowest, 0)), None if highest == math.inf else int(highest)


def _range_text(lowest: int, highest: int | None) -> str:
    """In the notation of the `shapes=` option."""
    return str(lowest) if lowest == highest else f"{lowest}~{'' if highest is None else highest}"


def _save(model: onnx.ModelProto, path: Path, original: Path | None) -> None:
    from anyshape.frontends.onnx.files import write_model

    write_model(model, path)
    moved = original and original.parent.resolve() != path.parent.resolve()
    if moved and any(tensor.external_data for tensor in model.graph.initializer):
        warn(f"the weights are in files beside '{original}': copy them to where '{path}' is")
