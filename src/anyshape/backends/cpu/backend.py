"""The back end of the targets `cpu` and `cpu:NAME`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from anyshape.errors import Error
from anyshape.runtime.arguments import as_input
from anyshape.runtime.executable import Executable
from anyshape.runtime.image import Image
from anyshape.target import TargetMachine, resolve_target

if TYPE_CHECKING:
    from anyshape.host.program import Program


class CpuBackend:
    argument = staticmethod(as_input)

    def __init__(self, name: str = "cpu", target: TargetMachine | None = None) -> None:
        self.name, self.target = name, target or resolve_target(name)

    @property
    def code_key(self) -> str | None:
        return self.target.key

    def check_runs_here(self) -> None:
        if not self.target.runs_here:
            raise Error(f"this machine lacks instructions that the target '{self.name}' uses")

    def generate(self, program: Program) -> Image:
        from anyshape.backends.cpu.codegen import build_image

        return build_image(program, self.target)

    def listings(self) -> dict[str, Callable[[Program], str]]:
        from anyshape.backends.cpu.codegen import emit_program
        from anyshape.backends.llvm.assembler import disassemble

        target = self.target
        return {
            "llvm": lambda program: emit_program(program, target),
            "assembly": lambda program: disassemble(emit_program(program, target), target),
        }

    def load(self, image: Image, threads: int) -> Executable:
        return Executable(image, threads)
