"""What the commands print: tables for people, JSON for programs, errors as one line."""

from __future__ import annotations

import functools
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anyshape import progress
from anyshape.errors import Error, printable

_PIPE_WIDTH = 10_000  # a program that reads the table wants each row on one line


def _tell(kind: str, message: object) -> None:
    print(f"{kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def say(text: str) -> None:
    """Names from a model, and paths, may hold anything."""
    print(*map(printable, text.split("\n")), sep="\n")


def warn(message: object, *_: object) -> None:
    _tell("warning", message)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**kwargs: Any) -> None:
        try:
            with warnings.catch_warnings(), progress.on_terminal():
                warnings.showwarning = warn  # type: ignore[assignment]
                command(**kwargs)
        except BrokenPipeError:
            raise  # typer ends quietly
        except (Error, OSError, MemoryError) as error:
            message = str(error) or "out of memory"
            _tell("error", message)
            if kwargs.get("as_json"):
                print_json({"error": message})
            raise typer.Exit(1) from None

    return guarded


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def finite(number: float) -> float | None:
    """JSON has neither NaN nor infinities."""
    return number if math.isfinite(number) else None


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table)


def _cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case float():
            return f"{value:.4g}"
        case list() | tuple():
            return f"[{', '.join(map(_cell, value))}]"
        case dict():
            return ", ".join(f"{key}={each}" for key, each in value.items()) or "-"
    return printable(str(value))
