"""The way from a module of primitives to a program that can be called."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Iterator

from anyshape.backends.cpu.codegen import build_image
from anyshape.graph import Module
from anyshape.host.lowering import lower_module
from anyshape.host.program import Program
from anyshape.passes.pipeline import optimise
from anyshape.runtime.executable import Executable
from anyshape.runtime.system import forks
from anyshape.target import TargetMachine


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A compilation makes many objects that live to its end, so scanning them is wasted."""
    was_enabled = gc.isenabled()
    with forks.held_off():  # or the child would never collect again
        try:
            if was_enabled:
                gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


def host_program(module: Module, target: TargetMachine) -> Program:
    return lower_module(dataclasses.replace(module, graph=optimise(module.graph, target)), target)


def load_program(program: Program, target: TargetMachine, threads: int) -> Executable:
    return Executable(build_image(program, target), threads)
