"""The stages of a compilation, for whoever shows them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TypeAlias

Display: TypeAlias = Callable[[str], AbstractContextManager[object]]

_display: ContextVar[Display] = ContextVar("display", default=contextlib.nullcontext)


@contextlib.contextmanager
def shown_by(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def on_terminal() -> AbstractContextManager[None]:
    """Shows the stages if the standard error is a terminal."""
    return shown_by(_spinner) if sys.stderr and sys.stderr.isatty() else contextlib.nullcontext()


@contextlib.contextmanager
def _spinner(name: str) -> Iterator[None]:
    """It leaves no trace, so what a program prints is the same on a terminal and in a pipe."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as shown:
        shown.add_task(name, total=None)
        yield


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Stages inside it are not shown."""
    with _display.get()(name), shown_by(contextlib.nullcontext):
        yield
