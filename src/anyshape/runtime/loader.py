"""Loads object code into this process. This is the one file that knows the JIT linker."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref

from llvmlite import binding

from anyshape.runtime.system import forks, libraries

_loading = threading.Lock()


@functools.cache
def _initialise() -> None:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    for name, address in libraries.symbols().items():
        binding.add_symbol(name, address)
    with contextlib.suppress(RuntimeError):  # outside glibc, the C library has the math functions
        binding.load_library_permanently("libm.so.6")


def _unload(
    engine: binding.ExecutionEngine, context: binding.ContextRef, code: tuple[bytes, ...]
) -> None:
    """Closes the engine and then its context, an order that the cycle collector would not keep.

    The engine refers to `code`.
    """
    engine.close()
    context.close()


class Library:
    """Object code, mapped for as long as this object lives."""

    def __init__(self, *code: bytes) -> None:
        with forks.held_off(), _loading:
            _initialise()
            machine = binding.Target.from_triple(
                binding.get_process_triple()
            ).create_target_machine()
            context = binding.create_context()
            # llvmlite's memory manager keeps an object's code and constants within 2 GB.
            self._engine = binding.create_mcjit_compiler(
                binding.parse_assembly("", context), machine, use_lmm=True
            )
            # Not at exit, since worker threads still run then.
            weakref.finalize(self, _unload, self._engine, context, code).atexit = False
            for part in code:
                self._engine.add_object_file(binding.ObjectFileRef.from_data(part))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        assert address, f"no function {name}"
        return address
