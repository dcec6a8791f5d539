"""From a host program to an image of native code."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from anyshape.backends.cpu.attention import emit_attention
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.loop_kernel import emit_loop_kernel
from anyshape.backends.cpu.matmul import emit_matmul
from anyshape.backends.cpu.pool import emit_pool
from anyshape.backends.cpu.sort import emit_sort
from anyshape.backends.cpu.task_kernel import emit_task_kernel
from anyshape.backends.native.assembler import assemble, assemble_parts
from anyshape.backends.native.host import emit_entry, kernel_name
from anyshape.backends.native.llvm import PTR, VOID, Module
from anyshape.host.program import Program
from anyshape.loops import AttentionKernel, Kernel, LoopKernel, MatmulKernel, SortKernel
from anyshape.loops.listing import Listing
from anyshape.loops.statements import TaskKernel
from anyshape.runtime.image import Image
from anyshape.target import Target

_EMITTERS: dict[type[Kernel], Callable[[Any, KernelFunction, NewTask], None]] = {
    LoopKernel: emit_loop_kernel,
    MatmulKernel: emit_matmul,
    AttentionKernel: emit_attention,
    SortKernel: emit_sort,
    TaskKernel: emit_task_kernel,
}
_LINES_PER_PART = 2_000  # about a tenth of a second of LLVM's time


def emit_program(program: Program, target: Target) -> str:
    """The program as one module of LLVM IR."""
    (whole,) = _emit_parts(program, target, math.inf)
    return whole


def _emit_parts(program: Program, target: Target, lines: float) -> Iterator[str]:
    module = Module(target.features)
    emit_entry(module, "init", program.init)
    emit_entry(module, "main", program.main)
    for number, (kernel, listing) in enumerate(program.kernels):
        if module.pending_lines > lines:
            yield module.take_part()
        _emit_kernel(module, kernel_name(number), kernel, listing, target)
    yield module.take_part()


def _emit_kernel(
    module: Module, name: str, kernel: Kernel, listing: Listing, target: Target
) -> None:
    names = (f"{name}_task{number}" for number in itertools.count())
    entry = KernelFunction(
        module.function(name, VOID, [PTR, PTR], optimised=False), listing, target
    )
    _EMITTERS[type(kernel)](kernel, entry, lambda: Task(module, next(names), listing, target))


@functools.cache
def _pool_code(target: Target) -> bytes:
    module = Module(target.features)
    emit_pool(module)
    return assemble(str(module), target)


def build_image(program: Program, target: Target) -> Image:
    code = assemble_parts(_emit_parts(program, target, _LINES_PER_PART), target)
    return Image(code, _pool_code(target), program.layout)
