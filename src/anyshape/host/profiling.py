"""Makes main record what each launch costs."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from anyshape.host.program import Branch, Compute, Launch, Program, Record, Repeat, Step, Timed
from anyshape.loops import Kernel
from anyshape.loops.footprint import operations, traffic


@dataclass(frozen=True)
class Probe:
    """`cell` starts a `Record`."""

    cell: int
    launch: Launch
    kind: str


def kind_of(kernel: Kernel) -> str:
    return type(kernel).__name__.removesuffix("Kernel").removeprefix("Block").lower()


def add_probes(program: Program) -> list[Probe]:
    probes: list[Probe] = []

    def probed(launch: Launch) -> list[Step]:
        kernel, listing = program.kernels[launch.kernel]
        atoms = dict(zip(listing.sizes, launch.arguments[len(listing.buffers) :], strict=False))
        amounts = program.layout.cells
        record = amounts + 2
        program.layout.cells = record + len(Record)
        probes.append(Probe(record, launch, kind_of(kernel)))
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
                step = dataclasses.replace(step, body=visit(step.body))
            result += probed(step) if isinstance(step, Launch) else [step]
        return result

    program.main = visit(program.main)
    return probes
