"""The Ascend targets. They are written to a folder, from which triton-ascend runs them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from anyshape.compiler import host_program
from anyshape.errors import Error
from anyshape.target import Device, driving
from anyshape.tiling.targets import Target

if TYPE_CHECKING:
    from anyshape.graph import Module
    from anyshape.host.program import Program


class AscendBackend:
    code_key = None

    def __init__(self, name: str) -> None:
        planned = Target.named(name)
        self.name, self.device = name, Device(name, planned.cores, planned.budget)
        self.target = driving(self.device)

    def lower(self, module: Module) -> Program:
        return host_program(module, self.target)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            f"the target '{self.name}' does not run in this process: write its kernels and their "
            f"launcher with `anyshape compile MODEL --target {self.name} -o FOLDER`"
        )

    check_runs_here = build = load = argument = _refuse
