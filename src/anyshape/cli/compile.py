"""anyshape compile"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

from rich import filesize
from typer import Option

from anyshape.cli import feeds, options
from anyshape.cli.reporting import print_json, say
from anyshape.errors import Error

Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="INPUT=DIM,...",
        help="Name, fix, bound or free an input's dimensions: x=batch,3,1~1024,-1.",
    ),
]


def compile(
    source: options.Source,
    output: Annotated[
        Path, Option("--output", "-o", help="The file to write; for Ascend, a folder.")
    ],
    target: Annotated[
        str, Option(help="cpu, cpu:NAME, cuda, cuda:sm_NN, ascend910b, ascend910_93 or ascend950.")
    ] = "cpu",
    shapes: Shapes = None,
    strict: Annotated[bool, Option("--strict", help="Axes of one name must agree.")] = False,
    skip_padding: Annotated[
        str | None, Option(metavar="MASK", help="Return zeros where this input is 0, at no cost.")
    ] = None,
    precision: options.Precision = "full",
    inputs: options.InputFiles = None,
    sizes: options.Sizes = None,
    as_json: options.AsJson = False,
) -> None:
    """Compile a model into one file that anyshape.load opens. The target may be another machine.

    For Ascend it writes a folder of kernels, whose self-check takes --input and --size.
    """
    from anyshape.api.entry import open_provider
    from anyshape.api.saved import save
    from anyshape.compiler import Options

    options.check_output(output, source)
    is_ascend = target.startswith("ascend")
    if (inputs or sizes) and not is_ascend:
        raise Error("--input and --size are for the self-check of an Ascend target")
    began = time.perf_counter()
    chosen = Options.of(_parse_shapes(shapes or []), strict, skip_padding, precision)
    provider = open_provider(source, target, chosen)
    if is_ascend:
        from anyshape.api.ascend_export import export

        call = feeds.prepare(inputs, provider, feeds.parse_sizes(sizes), seed=0)
        with call.advising():
            kernels = export(provider, output, call.tensors)
        if as_json:
            print_json({"output": str(output), "target": target, "kernels": kernels})
        else:
            say(f"Wrote {kernels} kernels for {target} to {output}.")
            say(f"Check them on the NPU with: python {output / 'self_check.py'}")
        return
    saving = save(provider, output)
    seconds, size = time.perf_counter() - began, output.stat().st_size
    if as_json:
        report = {"output": str(output), "target": target, "bytes": size, **saving._asdict()}
        print_json(report | {"compile_seconds": seconds})
        return
    say(f"Wrote {output} ({filesize.decimal(size)}) for {target} in {seconds:.2f} s.")
    if not saving.programs:
        print("It holds no compiled code: loading it compiles its graph.")


def _parse_shapes(texts: list[str]) -> dict[str, list[int | str]] | None:
    shapes: dict[str, list[int | str]] = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        if not name:
            raise Error(f"--shape takes INPUT=DIM,..., such as x=batch,3, not '{text}'")
        entries = [entry.strip() for entry in listed.split(",")]
        shapes[name] = [int(e) if e.removeprefix("-").isdecimal() else e for e in entries]
    return shapes or None
