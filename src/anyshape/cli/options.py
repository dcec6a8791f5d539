"""The arguments that several commands share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from anyshape.errors import Error

Source = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An ONNX, .pt2 or saved file, or hf://owner/repo/file.onnx.",
    ),
]
InputFiles = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="FILE",
        help="An .npz file of arrays by name, or NAME=FILE.npy. Other inputs are random.",
    ),
]
Sizes = Annotated[
    list[str] | None,
    Option("--size", "-s", metavar="NAME=N,...", help="Dimensions of the random inputs."),
]
Seed = Annotated[int, Option(min=0, help="Of the random inputs.")]
Threads = Annotated[int | None, Option(min=1, help="Default: every available core.")]
Target = Annotated[
    str, Option(help="cpu, cpu:NAME with LLVM's name for a CPU, cuda, or cuda:sm_NN.")
]
Precision = Annotated[str, Option(help="full, half, int8 or int4: the lower, the faster.")]
OutputFile = Annotated[Path | None, Option("--output", "-o", help="Write the result to this file.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, for programs to read.")]


def check_output(output: Path | None, source: str) -> None:
    if output and os.path.exists(output) and os.path.exists(source) and output.samefile(source):
        raise Error(f"'{output}' is the model itself: choose another file to write")
