"""Compiles LLVM IR to object files, in parallel and through the disk cache."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from llvmlite import binding

from anyshape.runtime.system.background import BackgroundWork
from anyshape.runtime.system.cores import default_threads
from anyshape.storage import cache
from anyshape.target import TargetMachine

_MOST_THREADS = 8  # Python cannot generate IR fast enough for more
# Windows grows a stack page by page, so LLVM calls `__chkstk` before a large frame. That call is
# always direct, and this stub takes it through the GOT.
_STACK_PROBE = 'module asm "__chkstk: jmp *probe_stack@GOTPCREL(%rip)"'


@functools.cache
def _initialise() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()


def _triple(target: TargetMachine) -> str:
    """On Windows, code has that system's calling convention, but the loader wants ELF objects."""
    return f"{target.triple}-elf" if "windows" in target.triple else target.triple


def _machine(target: TargetMachine) -> binding.TargetMachine:
    _initialise()
    flags = [f"-{name}" for name in sorted(target.lacks)] + [
        f"+{name}" for name in sorted(target.features)
    ]
    return binding.Target.from_triple(_triple(target)).create_target_machine(
        target.cpu, ",".join(flags), opt=2, reloc="pic", codemodel="small", jit=True
    )


def _without_plt(text: str) -> str:
    """Calls other objects through the GOT, as `-fno-plt` does: they may be loaded over 2 GB away.

    The loader would link a direct call to them, and reserves no room for a stub's address.
    """
    declared = re.sub(r"^declare (?!.*@llvm\.).*", r"\g<0> nonlazybind", text, flags=re.MULTILINE)
    return f'{declared}\n!llvm.module.flags = !{{!0}}\n!0 = !{{i32 7, !"RtLibUseGOT", i32 1}}'


def _prepared(text: str, target: TargetMachine) -> tuple[binding.TargetMachine, binding.ModuleRef]:
    """Parses `text` and runs only the cheapest passes: CSE and hoisting are already done."""
    machine = _machine(target)
    if target.triple.startswith("x86_64"):
        text = _without_plt(text)
        if "windows" in target.triple:
            text = f"{text}\n{_STACK_PROBE}"
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = _triple(target), str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(
        module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    )
    return machine, module


@functools.cache
def _unlocked_emitter() -> Any:
    """LLVM's object emitter without llvmlite's global lock, which separate contexts do not need."""
    locked = binding.ffi.lib.LLVMPY_TargetMachineEmitToMemory
    function = ctypes.CDLL(binding.ffi.lib._name).LLVMPY_TargetMachineEmitToMemory
    function.argtypes, function.restype = locked.argtypes, locked.restype
    return function


def _emit_object(machine: binding.TargetMachine, module: binding.ModuleRef) -> bytes:
    library, problem = binding.ffi.lib, ctypes.c_char_p()
    buffer = _unlocked_emitter()(machine, module, 1, ctypes.byref(problem))
    assert buffer, problem.value
    try:
        return ctypes.string_at(
            library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        )
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def assemble(text: str, target: TargetMachine) -> bytes:
    return assemble_parts([text], target)[0]


def assemble_parts(parts: Iterable[str], target: TargetMachine) -> tuple[bytes, ...]:
    """One object file for each part. Workers compile cache misses while later parts are built."""
    objects: list[bytes | Future[bytes]] = []
    fresh: dict[str, Future[bytes]] = {}
    with BackgroundWork(min(default_threads(), _MOST_THREADS)) as workers:
        for part in parts:
            key = f"{target.key}\n{part}"
            if not (cached := cache.fetch_bytes(key)):
                fresh[key] = workers.submit(_emit_object, *_prepared(part, target))
            objects.append(cached or fresh[key])
        cache.store_bytes({key: future.result() for key, future in fresh.items()})
        return tuple(each.result() if isinstance(each, Future) else each for each in objects)


def disassemble(text: str, target: TargetMachine) -> str:
    machine, module = _prepared(text, target)
    listing: str = machine.emit_assembly(module)
    return listing
