"""Prints docs/operators.md: `python -m anyshape.frontends.onnx.reference_page`."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from anyshape.frontends.onnx import functions, reference
from anyshape.frontends.onnx.registry import converters

_INTRODUCTION = """\
# ONNX operators

This page is generated from the converter registry. To bring it up to date:

```sh
python -m anyshape.frontends.onnx.reference_page > docs/operators.md
```

anyshape reads opsets 7 to {newest}, as onnx {version} defines them, with local functions and
external data. A model with an unsupported operator raises `ModelError`, which names all such
operators at once. With a newer onnx its opsets are read too, but a node is refused if it uses an
attribute or an input that they add to a compiled operator.

| Element types | Support |
|---|---|
| bool, integers of 8 to 64 bits, float32, float64 | every operator that is defined on them |
| float16, bfloat16 | the same; arithmetic runs in float32 |
| float8, float6, float4, int4, int2 and their variants | moved, cast and quantized |
| string | moved, compared and looked up, but never read: no casts, case or tokens |
| complex | refused |

Ranks and axes are fixed when a model is compiled. Where the value of a graph input decides one, as
the `axes` of a reduction may, the model is compiled once for each value that it is called with.

Inputs and outputs have onnxruntime's Python types. Strings are arrays of `str`, a sequence is a
list of arrays, a map is a dict, and `ZipMap` gives a list of dicts.
"""


def _label(domain: str, name: str) -> str:
    return f"`{domain}.{name}`" if domain else f"`{name}`"


def _section(title: str, lead: str, operators: Iterable[tuple[str, str]]) -> str:
    return f"## {title}\n\n{lead}\n\n{', '.join(_label(*key) for key in sorted(operators))}\n"


def render() -> str:
    table = converters()
    schemas = {(schema.domain, schema.name): schema for schema in onnx.defs.get_all_schemas()}
    fallbacks = reference.OPERATORS.intersection(schemas)
    others = set(schemas).difference(table, fallbacks)
    expanded = {key for key in others if functions.has_body(schemas[key])}
    rows = [
        f"| {_label(*key)} | {limits} |"
        for key, versions in sorted(table.items())
        if (limits := "; ".join(dict.fromkeys(entry.limits for entry in versions if entry.limits)))
    ]
    version = ".".join(onnx.__version__.split(".")[:2])
    return "\n".join(
        [
            _INTRODUCTION.format(newest=onnx.defs.onnx_opset_version(), version=version),
            _section("Compiled", "These are decomposed into primitives.", table),
            _section(
                "Compiled through their function bodies",
                "These are replaced by the operators that ONNX defines them with.",
                expanded,
            ),
            _section(
                "Fallbacks",
                "These run the NumPy code of `onnx.reference`. Each such node is listed in "
                "`model.stats.fallbacks`.",
                fallbacks,
            ),
            _section("Unsupported", "These standard operators are refused.", others - expanded),
            "\n".join(["## Limits", "", "| Operator | Limit |", "|---|---|", *rows, ""]),
        ]
    )


if __name__ == "__main__":
    print(render(), end="")
