"""The `Backend` interface: code generation and loading for one target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from anyshape.graph import Module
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
    """Only `load` and `argument` may need the target's hardware."""

    @property
    def name(self) -> str:
        """The target, as the user wrote it."""

    @property
    def target(self) -> TargetMachine: ...

    @property
    def code_key(self) -> str | None:
        """All that an image depends on besides model and compiler. None if it cannot be stored."""

    def check_runs_here(self) -> None:
        """Raises `Error` with the reason if this machine cannot run the target's code."""

    def lower(self, module: Module) -> Program: ...

    def build(self, program: Program) -> Any:
        """The image that `load` takes."""

    def load(self, image: Any, threads: int) -> Runnable: ...

    def argument(self, name: str, given: Any, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> Any:
        """What a caller gave, as `Runnable.run` takes it. Raises `InputError`."""
