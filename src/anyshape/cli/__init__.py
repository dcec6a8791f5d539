"""The `anyshape` command."""

from __future__ import annotations

import typer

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


def main() -> None:
    app(prog_name="anyshape")
