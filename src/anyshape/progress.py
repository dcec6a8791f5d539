"""The stages of a compilation, for whoever shows them."""

from __future__ import annotations

import contextlib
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


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Stages inside it are not shown."""
    with _display.get()(name), shown_by(contextlib.nullcontext):
        yield
