"""The IR of each stage of a compilation, as text."""

from __future__ import annotations

from anyshape.backends.base import Backend
from anyshape.backends.cpu.backend import CpuBackend
from anyshape.backends.cpu.codegen import emit_program
from anyshape.backends.llvm.assembler import disassemble
from anyshape.backends.triton.codegen import routines_of
from anyshape.backends.triton.source import preamble
from anyshape.errors import Error
from anyshape.graph import Module, format_graph
from anyshape.host.printer import step_lines
from anyshape.passes.pipeline import stages

_HOST_STAGES = ("kernels", "host")
_NATIVE_STAGES = ("llvm", "assembly")


def listing_at(stage: str, module: Module, backend: Backend) -> str:
    if stage == "imported":
        return format_graph(module.graph)
    if stage in _HOST_STAGES:
        program = backend.lower(module)
        if stage == "kernels":
            listings = enumerate(listing for _, listing in program.kernels)
            return "\n\n".join(f"kernel{number}: {each.text}" for number, each in listings)
        return "\n\n".join(
            "\n  ".join([f"{name}:", *step_lines(steps, program)])
            for name, steps in (("init", program.init), ("main", program.main))
        )
    if stage in _NATIVE_STAGES and isinstance(backend, CpuBackend):
        text = emit_program(backend.lower(module), backend.target)
        return text if stage == "llvm" else disassemble(text, backend.target)
    device = backend.target.device
    if stage == "triton" and device:
        return "\n".join(
            f"# kernel{number}: {each.programs} programs if none of {list(each.when)} is negative"
            f"\n{each.source.removeprefix(preamble(device.is_gpu)).lstrip()}"
            for number, own in enumerate(routines_of(backend.lower(module), device))
            for each in own
        )
    known = ["imported"]
    for name, graph in stages(module.graph, backend.target):
        known.append(name.replace(" ", "-"))
        if stage in (name, known[-1]):
            return format_graph(graph)
    known += [*_HOST_STAGES, *(_NATIVE_STAGES if isinstance(backend, CpuBackend) else ["triton"])]
    raise Error(f"there is no stage '{stage}': use one of {', '.join(known)}")
