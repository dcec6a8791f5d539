"""Code generation for devices: from a host program to Triton routines, and on to a GPU image."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anyshape.backends.llvm.assembler import assemble
from anyshape.backends.llvm.host import emit_entry
from anyshape.backends.llvm.ir import Module
from anyshape.backends.triton import cubins
from anyshape.backends.triton.attention import attention_routines
from anyshape.backends.triton.driver_calls import emit_queue
from anyshape.backends.triton.host import Compiled, GpuSteps, emit_launcher
from anyshape.backends.triton.matmul import matmul_routines
from anyshape.backends.triton.nests import loop_routines
from anyshape.backends.triton.routines import Routine, Scene, WrittenRoutines
from anyshape.backends.triton.sort import sort_routines
from anyshape.backends.triton.source import preamble
from anyshape.host import program as host
from anyshape.host.program import Program, all_steps
from anyshape.loops import Kernel, LoopKernel, SortKernel
from anyshape.loops.block_kernels import BlockAttentionKernel, BlockMatmulKernel
from anyshape.runtime.abi import Status
from anyshape.runtime.cuda.abi import CudaImage, Record
from anyshape.target import Device, TargetMachine

_SCHEDULES: dict[type[Kernel], Callable[[Any, Scene], Iterable[Routine]]] = {
    LoopKernel: loop_routines,
    BlockMatmulKernel: matmul_routines,
    BlockAttentionKernel: attention_routines,
    SortKernel: sort_routines,
    WrittenRoutines: lambda kernel, _: kernel.routines,
}


def routines_of(program: Program, device: Device) -> list[list[Routine]]:
    """Returns the routines of each kernel."""
    found = []
    for number, (kernel, listing) in enumerate(program.kernels):
        written = {store.buffer for store in kernel.stores}
        scene = Scene(listing, program.ranges[number], device, written)
        found.append(list(_SCHEDULES[type(kernel)](kernel, scene)))
    return found


def format_routines(program: Program, device: Device) -> str:
    return "\n".join(
        f"# kernel{number}: {each.programs} programs if none of {list(each.when)} is negative"
        f"\n{each.source.removeprefix(preamble(device.is_gpu)).lstrip()}"
        for number, own in enumerate(routines_of(program, device))
        for each in own
    )


def build_image(program: Program, target: TargetMachine) -> CudaImage:
    assert target.device
    routines, layout = routines_of(program, target.device), program.layout
    made = cubins.compile_routines([each for own in routines for each in own], target.device)
    numbers = {cubin: number for number, cubin in enumerate(dict.fromkeys(made))}
    record_cells = Record.ARGUMENTS + max((cubin.parameters for cubin in made), default=1)

    module, rest = Module(target), iter(made)
    for number, ((_, listing), own) in enumerate(zip(program.kernels, routines, strict=True)):
        pairs = zip(own, rest, strict=False)
        compiled = [Compiled(routine, numbers[cubin], cubin) for routine, cubin in pairs]
        emit_launcher(module, number, listing, compiled, record_cells)
    main = all_steps(program.main)
    on_host = {port.cell for port in layout.inputs}.intersection(
        step.source for step in main if isinstance(step, host.Read) and step.target != step.source
    ).difference(_read_on_device(program))
    emit_entry(module, "init", program.init, lambda frame: GpuSteps(frame, on_host))
    emit_entry(module, "main", program.main, lambda frame: GpuSteps(frame, on_host))
    emit_queue(module, record_cells, Status.FIRST_FAILURE + len(layout.failures))

    def is_fixed(step: host.Step) -> bool:
        if isinstance(step, host.Read):
            return step.target == step.source or step.source in on_host
        return not isinstance(step, host.Append | host.CallPython | host.Repeat)

    tables = {step.source for step in main if isinstance(step, host.ReadTable)}
    launches = [step.kernel for step in main if isinstance(step, host.Launch)]
    return CudaImage(
        (assemble(str(module), target),),
        layout,
        tuple(numbers),
        record_cells,
        sum(len(routines[kernel]) for kernel in launches),
        tuple(n for n, port in enumerate(layout.inputs) if port.cell in on_host | tables),
        all(map(is_fixed, main)),
        any(program.kernels[kernel][1].failures for kernel in launches),
    )


def _read_on_device(program: Program) -> Iterator[int]:
    for step in all_steps(program.main):
        if isinstance(step, host.Launch):
            yield from step.arguments[: len(program.kernels[step.kernel][1].buffers)]
        elif isinstance(step, host.Append):
            yield step.source
    yield from (port.cell for call in program.layout.fallbacks for port in call.operands)
