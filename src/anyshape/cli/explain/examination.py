"""Compiles a model for one call and keeps what a compilation usually drops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anyshape import dims, progress
from anyshape.api.provider import ProgramProvider
from anyshape.api.variants import Variant, pinned_values
from anyshape.backends.base import Backend
from anyshape.backends.cpu.backend import CpuBackend
from anyshape.backends.cpu.limits import Limits
from anyshape.cli.feeds import Call
from anyshape.cli.profiling import ProfiledModel
from anyshape.compiler import compile_module
from anyshape.dims import Size, Symbol
from anyshape.frontends.source import NeedsValuesError
from anyshape.graph import Module
from anyshape.host.program import Compute, Program, all_steps
from anyshape.runtime.arguments import as_input


@dataclass(frozen=True)
class Measurement:
    launches: dict[int, dict[str, Any]]  # by the identity of each launch that ran
    call_ms: float
    limits: Limits
    threads: int
    frame: Sequence[int]


@dataclass(frozen=True)
class Examination:
    module: Module
    program: Program
    call: Call
    measurement: Measurement | None = None

    @functools.cached_property
    def _known(self) -> dict[Symbol, int]:
        pairs: list[tuple[Size, int]] = []
        if self.measurement:  # the run has learned the sizes that depend on data
            steps = (s for s in all_steps(self.program.main) if isinstance(s, Compute))
            frame = self.measurement.frame
            pairs += ((a.size, frame[cell]) for step in steps for a, cell in step.atoms.items())
        for name, declared in zip(self.module.input_names, self.module.input_types, strict=True):
            pairs += zip(declared.shape, self.call.tensors[name].shape, strict=False)
        atoms = ((dims.as_atom(size), value) for size, value in pairs)
        return {atom: value for atom, value in atoms if isinstance(atom, Symbol)}

    def value_of(self, size: Size) -> int | None:
        """Returns the value of `size` in this call, if that is known."""
        value = dims.substitute(size, self._known)
        return value if isinstance(value, int) else None

    def estimate_of(self, size: Size) -> int:
        return max(dims.estimate(dims.substitute(size, self._known)), 0)


def can_profile(backend: Backend) -> bool:
    return isinstance(backend, CpuBackend) and backend.target.runs_here


def module_for(provider: ProgramProvider, call: Call) -> Module:
    declared = {info.name: info for info in provider.interface.declared}
    variant = Variant(overridden=provider.interface.optional.intersection(call.feed))
    while True:
        try:
            return provider.module(variant)
        except NeedsValuesError as error:
            arrays = {n: as_input(n, call.tensors[n], *declared[n][1:]) for n in error.names}
            variant = variant._replace(pinned=variant.pinned + pinned_values(arrays))


def lowered(provider: ProgramProvider, call: Call) -> Examination:
    module = module_for(provider, call)
    program = compile_module(module, provider.backend, provider.options, until="host")
    return Examination(module, program, call)


def profiled(provider: ProgramProvider, call: Call, threads: int | None) -> Examination:
    model = ProfiledModel(provider, threads)
    model(call.feed)  # it may compile a second program
    with progress.stage("Timing the kernels"):
        rows, outside = model.medians(call.feed)
        limits, latest = model.limits(), model.latest
    launches = {id(probe.launch): row for probe, row in rows}
    nanoseconds = outside + sum(row["nanoseconds"] for _, row in rows)
    frame = latest.executable.last_frame
    measurement = Measurement(launches, nanoseconds / 1e6, limits, model._threads, frame)
    return Examination(latest.module, latest.program, call, measurement)
