"""Turns LLVM IR into an object file."""

from __future__ import annotations

import functools
import threading

from llvmlite import binding

from anyshape.target import Target

_compiling = threading.Lock()  # LLVM's global context is not thread-safe


@functools.cache
def _machine(target: Target) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    flags = [f"-{name}" for name in sorted(target.lacks)] + [
        f"+{name}" for name in sorted(target.features)
    ]
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(flags), opt=2, reloc="pic", codemodel="small", jit=True
    )


def _prepared(text: str, target: Target) -> binding.ModuleRef:
    """Only the cheapest passes run: the loop IR has already hoisted and shared what it can."""
    machine = _machine(target)
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(
        module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    )
    return module


def assemble(text: str, target: Target) -> bytes:
    with _compiling:
        code: bytes = _machine(target).emit_object(_prepared(text, target))
    return code


def disassemble(text: str, target: Target) -> str:
    with _compiling:
        listing: str = _machine(target).emit_assembly(_prepared(text, target))
    return listing
