"""Instruments a host program, so that main records the time, work and traffic of each launch."""

from __future__ import annotations

from dataclasses import replace

from anyshape.host.program import Branch, Compute, Launch, Program, Record, Repeat, Step, Timed
from anyshape.loops import Kernel
from anyshape.loops.footprint import operations, traffic


def kind_of(kernel: Kernel) -> str:
    return type(kernel).__name__.removesuffix("Kernel").removeprefix("Block").lower()


def add_timers(program: Program) -> Program:
    """Returns a copy of `program` in which each launch of main is `Timed`."""
    layout = replace(program.layout)

    def timed(launch: Launch) -> list[Step]:
        kernel, listing = program.kernels[launch.kernel]
        atoms = dict(zip(listing.sizes, launch.arguments[len(listing.buffers) :], strict=False))
        amounts = layout.cells
        record = amounts + 2
        layout.cells = record + len(Record)
        sizes = enumerate((operations(kernel), traffic(kernel)), amounts)
        return [
            *(Compute(cell, None, (size,), atoms) for cell, size in sizes),
            Timed(launch, record, amounts, amounts + 1),
        ]

    def visit(steps: list[Step]) -> list[Step]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Branch):
                step = Branch(step.test, visit(step.then), visit(step.otherwise))
            elif isinstance(step, Repeat):
                step = replace(step, body=visit(step.body))
            result += timed(step) if isinstance(step, Launch) else [step]
        return result

    return replace(program, layout=layout, main=visit(program.main))
