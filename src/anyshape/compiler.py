"""The way from a module of primitives to a program that can be called."""

from __future__ import annotations

import dataclasses

from anyshape.backends.cpu.codegen import build_image
from anyshape.graph import Module
from anyshape.host.lowering import lower_module
from anyshape.host.program import Program
from anyshape.passes.pipeline import optimise
from anyshape.runtime.executable import Executable
from anyshape.target import Target


def host_program(module: Module, target: Target) -> Program:
    return lower_module(dataclasses.replace(module, graph=optimise(module.graph, target)), target)


def load_program(program: Program, target: Target, threads: int) -> Executable:
    return Executable(build_image(program, target), threads)
