"""The targets `cpu` and `cpu:NAME`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anyshape.errors import Error
from anyshape.runtime.arguments import as_input
from anyshape.runtime.executable import Executable
from anyshape.runtime.image import Image
from anyshape.target import resolve_target

if TYPE_CHECKING:
    from anyshape.graph import Module
    from anyshape.host.program import Program


class CpuBackend:
    """The compiler is imported only when it is needed: stored code runs without it."""

    argument = staticmethod(as_input)

    def __init__(self, name: str) -> None:
        self.name, self.target = name, resolve_target(name)

    @property
    def code_key(self) -> str | None:
        return self.target.key

    def check_runs_here(self) -> None:
        if not self.target.runs_here:
            raise Error(f"this machine lacks instructions that the target '{self.name}' uses")

    def lower(self, module: Module) -> Program:
        from anyshape.compiler import host_program

        return host_program(module, self.target)

    def build(self, program: Program) -> Image:
        from anyshape.backends.cpu.codegen import build_image

        return build_image(program, self.target)

    def load(self, image: Image, threads: int) -> Executable:
        return Executable(image, threads)
