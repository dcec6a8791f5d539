"""The `anyshape` command."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

import anyshape
from anyshape.cli import bench, check, compile, demo, explain, run, shapes, tile
from anyshape.cli.reporting import reporting_errors

app = typer.Typer(
    help="Compile a tensor graph once, run it at any shape.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS = (
    demo.demo, run.run, compile.compile, shapes.shapes, explain.explain, bench.bench, check.check,
    tile.tile,
)  # fmt: skip
for command in _COMMANDS:
    app.command()(reporting_errors(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"anyshape {anyshape.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has few of a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="anyshape")
