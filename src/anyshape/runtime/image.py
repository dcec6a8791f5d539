"""The image of a compiled program: its object code, and the layout of its frame."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True)
class Port:
    """A tensor in the frame. `cell` holds its address, and is a slot if the tensor is a result."""

    dtype: np.dtype[Any]
    cell: int
    size_cells: tuple[int, ...]


@dataclass(frozen=True)
class Witness:
    """A size that a failed check depends on, and the inputs' axes that have it."""

    symbol: str
    cell: int
    axes: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class FailureReport:
    """`text` may mention `{value}` and `{limit}` if the failure is inside a kernel."""

    origin: str
    text: str
    witnesses: tuple[Witness, ...] = ()
    inputs: tuple[str, ...] = ()
    is_assumption: bool = False
    is_about_names: bool = False
    choice: str = ""  # as in `Guard`


@dataclass(frozen=True)
class PythonCall:
    name: str
    function: Callable[..., Sequence[Array]]
    operands: tuple[Port, ...]
    results: tuple[Port, ...]


@dataclass
class Layout:
    """The frame of a program. The inputs' cells follow the header: each address, then its sizes."""

    cells: int
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    constants: dict[int, Array] = field(default_factory=dict)  # read by main
    init_constants: dict[int, Array] = field(default_factory=dict)  # dropped after init
    persistent: dict[int, int] = field(default_factory=dict)  # bytes that init fills for main
    arenas: list[int] = field(default_factory=list)
    failures: list[FailureReport] = field(default_factory=list)
    fallbacks: list[PythonCall] = field(default_factory=list)
    parameter_bytes: tuple[int, ...] = ()  # of the live weights that the last input points to

    def input_struct(self) -> struct.Struct:
        """The format of the inputs' cells, which start at `INPUTS_OFFSET`."""
        return struct.Struct(f"{sum(1 + len(port.size_cells) for port in self.inputs)}q")


@dataclass(frozen=True)
class Image:
    """`code` exports `init` and `main`; `pool_code` exports `parallel`, `worker` and `member`."""

    code: tuple[bytes, ...]  # object files, linked by name
    pool_code: bytes
    layout: Layout
