"""The back end of the Ascend targets. Its image is exported, and triton-ascend runs it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from anyshape.backends.triton.ascend.export import AscendImage, build_image
from anyshape.backends.triton.codegen import format_routines
from anyshape.errors import Error
from anyshape.host.program import Program
from anyshape.target import Device, driving
from anyshape.tiling.targets import Target


class AscendBackend:
    code_key = None

    def __init__(self, name: str) -> None:
        chip = Target.named(name)
        assert isinstance(chip.cores, int)
        self.name, self.device = name, Device(name, chip.cores, chip.budget)
        self.target = driving(self.device)

    def generate(self, program: Program) -> AscendImage:
        return build_image(program, self.device)

    def listings(self) -> dict[str, Callable[[Program], str]]:
        return {"triton": partial(format_routines, device=self.device)}

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            f"the target '{self.name}' does not run in this process: write its kernels and their "
            f"launcher with `anyshape compile MODEL --target {self.name} -o FOLDER`"
        )

    check_runs_here = load = argument = _refuse
