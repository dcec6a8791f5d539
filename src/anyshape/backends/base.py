"""The `Backend` interface: code generation and loading for one target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from anyshape.host.program import Program
    from anyshape.runtime.image import PythonCall
    from anyshape.target import TargetMachine


class Runnable(Protocol):
    @property
    def fallbacks(self) -> Sequence[PythonCall]: ...

    @property
    def arena_bytes(self) -> int: ...

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Takes dense NumPy arrays of the right types, or what `Backend.argument` returned."""


@runtime_checkable
class Backend(Protocol):
    """Only `load` and `argument` need the target's hardware.

    A back end imports its code generator on first use, since stored code runs without it.
    """

    @property
    def name(self) -> str:
        """The target's name, as the user wrote it."""

    @property
    def target(self) -> TargetMachine: ...

    @property
    def code_key(self) -> str | None:
        """The target's part of a cache key, or None if its images cannot be stored."""

    def check_runs_here(self) -> None:
        """Raises `Error` with the reason if this machine cannot run the target's code."""

    def generate(self, program: Program) -> Any:
        """Generates the program's code, and returns the image that `load` takes."""

    def listings(self) -> dict[str, Callable[[Program], str]]:
        """Returns, by name, the ways to print the code that `generate` makes."""

    def load(self, image: Any, threads: int) -> Runnable: ...

    def argument(self, name: str, given: Any, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> Any:
        """Converts a caller's array to what `Runnable.run` takes. Raises `InputError`."""
