"""Loads object code into this process. This is the one file that knows the JIT linker."""

from __future__ import annotations

import contextlib
import functools
import threading

from llvmlite import binding

_loading = threading.Lock()


@functools.cache
def _initialise() -> None:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    with contextlib.suppress(RuntimeError):  # outside glibc, the C library has the math functions
        binding.load_library_permanently("libm.so.6")


class Library:
    """Object code, mapped for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        with _loading:
            _initialise()
            machine = binding.Target.from_triple(
                binding.get_process_triple()
            ).create_target_machine()
            empty = binding.parse_assembly("", binding.create_context())
            self._engine = binding.create_mcjit_compiler(empty, machine)
            self._code = code  # the object file refers to these bytes
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        assert address, f"no function {name}"
        return address
