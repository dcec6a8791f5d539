"""From a host program to an image of native code."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from anyshape.backends.cpu.attention import emit_attention
from anyshape.backends.cpu.frame import KernelFunction, NewTask, Task
from anyshape.backends.cpu.loop_kernel import emit_loop_kernel
from anyshape.backends.cpu.matmul import emit_matmul
from anyshape.backends.cpu.pool import emit_pool
from anyshape.backends.cpu.sort import emit_sort
from anyshape.backends.cpu.task_kernel import emit_task_kernel
from anyshape.backends.native.assembler import assemble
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


def emit_program(program: Program, target: Target) -> str:
    """The program as LLVM IR."""
    module = Module(target.features)
    for number, (kernel, listing) in enumerate(program.kernels):
        _emit_kernel(module, kernel_name(number), kernel, listing, target)
    emit_entry(module, "init", program.init)
    emit_entry(module, "main", program.main)
    return str(module)


def _emit_kernel(
    module: Module, name: str, kernel: Kernel, listing: Listing, target: Target
) -> None:
    names = (f"{name}_task{number}" for number in itertools.count())
    entry = KernelFunction(module.function(name, VOID, [PTR, PTR]), listing, target)
    _EMITTERS[type(kernel)](kernel, entry, lambda: Task(module, next(names), listing, target))


@functools.cache
def _pool_code(target: Target) -> bytes:
    module = Module(target.features)
    emit_pool(module)
    return assemble(str(module), target)


def build_image(program: Program, target: Target) -> Image:
    return Image(
        assemble(emit_program(program, target), target), _pool_code(target), program.layout
    )
