"""anyshape compile"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

from rich import filesize
from typer import Option

from anyshape.cli import options
from anyshape.cli.reporting import print_json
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
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    target: options.Target = "cpu",
    shapes: Shapes = None,
    strict: Annotated[bool, Option("--strict", help="Axes of one name must agree.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Compile a model into one file that anyshape.load opens. The target may be another machine."""
    from anyshape.api.entry import open_supply
    from anyshape.api.saved import save
    from anyshape.api.variants import Options

    if output.exists() and Path(source).exists() and output.samefile(source):
        raise Error(f"'{output}' is the model itself: choose another file to write")
    began = time.perf_counter()
    supply = open_supply(source, target, Options.of(_parse_shapes(shapes or []), strict))
    saving = save(supply, output)
    seconds, size = time.perf_counter() - began, output.stat().st_size
    if as_json:
        report = {"output": str(output), "target": target, "bytes": size, **saving._asdict()}
        print_json(report | {"compile_seconds": seconds})
        return
    print(f"Wrote {output} ({filesize.decimal(size)}) for {target} in {seconds:.2f} s.")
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
