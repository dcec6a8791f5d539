"""From a host program to an image of native code."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from anyshape.backends.cpu.attention import emit_attention
from anyshape.backends.cpu.forest import emit_forest
from anyshape.backends.cpu.fourier import emit_fourier
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.loop_kernel import emit_loop_kernel
from anyshape.backends.cpu.matmul import emit_matmul
from anyshape.backends.cpu.pool import emit_pool
from anyshape.backends.cpu.quantization import emit_quantization
from anyshape.backends.cpu.scan import emit_scan
from anyshape.backends.cpu.selection import emit_compaction, emit_suppression
from anyshape.backends.cpu.sort import emit_sort
from anyshape.backends.cpu.task_kernel import emit_task_kernel
from anyshape.backends.llvm.assembler import assemble, assemble_parts
from anyshape.backends.llvm.host import emit_entry, kernel_name
from anyshape.backends.llvm.ir import PTR, VOID, Module
from anyshape.host.program import Launch, Program, Timed, all_steps
from anyshape.loops import AttentionKernel, Kernel, LoopKernel, MatmulKernel, SortKernel
from anyshape.loops.listing import Listing
from anyshape.loops.row_kernels import (
    CompactKernel,
    ForestKernel,
    FourierKernel,
    QuantizeKernel,
    ScanKernel,
    SuppressionKernel,
)
from anyshape.loops.statements import TaskKernel
from anyshape.runtime.image import Image
from anyshape.target import TargetMachine

_EMITTERS: dict[type[Kernel], Callable[[Any, KernelFunction, NewTask], None]] = {
    LoopKernel: emit_loop_kernel,
    MatmulKernel: emit_matmul,
    AttentionKernel: emit_attention,
    SortKernel: emit_sort,
    CompactKernel: emit_compaction,
    SuppressionKernel: emit_suppression,
    ForestKernel: emit_forest,
    ScanKernel: emit_scan,
    FourierKernel: emit_fourier,
    QuantizeKernel: emit_quantization,
    TaskKernel: emit_task_kernel,
}
_LINES_PER_PART = 2_000  # about a tenth of a second of LLVM's time


def emit_program(program: Program, target: TargetMachine) -> str:
    """The program as one module of LLVM IR."""
    module = Module(target)
    for _ in _emit_functions(module, program, target):
        pass
    for define in module.routines.values():
        define(module)
    return str(module)


def _emit_functions(module: Module, program: Program, target: TargetMachine) -> Iterator[None]:
    """Pauses wherever all functions so far are finished."""
    emit_entry(module, "init", program.init)
    emit_entry(module, "main", program.main)
    launches = (
        step.launch if isinstance(step, Timed) else step for step in all_steps(program.main)
    )
    in_main = {step.kernel for step in launches if isinstance(step, Launch)}
    for number, (kernel, listing) in enumerate(program.kernels):
        yield
        # What only packs weights runs once, at the speed of memory.
        optimised = number in in_main or not isinstance(kernel, LoopKernel)
        _emit_kernel(module, kernel_name(number), kernel, listing, target, optimised)


def _emit_parts(program: Program, target: TargetMachine) -> Iterator[str]:
    """Each routine is a part of its own, which the disk cache then has for every model."""
    module, done = Module(target), 0

    def new_routines() -> Iterator[str]:
        nonlocal done
        waiting, done = list(module.routines.values())[done:], len(module.routines)
        for define in waiting:
            alone = Module(target)
            define(alone)
            yield str(alone)

    for _ in _emit_functions(module, program, target):
        yield from new_routines()
        if module.pending_lines > _LINES_PER_PART:
            yield module.take_part()
    yield from new_routines()
    yield module.take_part()


def _emit_kernel(
    module: Module,
    name: str,
    kernel: Kernel,
    listing: Listing,
    target: TargetMachine,
    optimised: bool,
) -> None:
    names = (f"{name}_task{number}" for number in itertools.count())
    fn = module.function(name, VOID, [PTR, PTR], optimised=False)
    entry = KernelFunction(fn, fn.parameters[1], listing, target)
    _EMITTERS[type(kernel)](
        kernel, entry, lambda: Task(module, next(names), listing, target, optimised)
    )


@functools.cache
def _pool_code(target: TargetMachine) -> bytes:
    module = Module(target)
    emit_pool(module)
    return assemble(str(module), target)


def build_image(program: Program, target: TargetMachine) -> Image:
    code = assemble_parts(_emit_parts(program, target), target)
    return Image(code, _pool_code(target), program.layout)
