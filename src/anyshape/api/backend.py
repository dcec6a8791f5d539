"""What `Model` needs of a kind of target, and the choice among the kinds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from anyshape.api.cpu import CpuBackend
from anyshape.errors import Error

if TYPE_CHECKING:
    from anyshape.graph import Module
    from anyshape.host.program import Program
    from anyshape.runtime.image import PythonCall
    from anyshape.target import Target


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
    def target(self) -> Target: ...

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


def backend_for(target: str) -> Backend:
    if not isinstance(target, str):
        raise Error(f"target must be a name such as 'cpu', not {target!r}")
    if target.partition(":")[0] == "cuda":
        from anyshape.api.cuda import CudaBackend

        return CudaBackend(target)
    if target.startswith("ascend"):
        from anyshape.api.ascend import AscendBackend

        return AscendBackend(target)
    return CpuBackend(target)


def runs_here(target: str) -> bool:
    try:
        backend_for(target).check_runs_here()
    except Error:
        return False
    return True
