"""Prints the IR after any stage of a compilation, for `explain --ir`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anyshape.api.provider import ProgramProvider
from anyshape.compiler import compile_module, graph_passes
from anyshape.errors import Error
from anyshape.fusion.printer import format_fused
from anyshape.graph import Module, format_graph
from anyshape.host.printer import format_kernels, format_program


def listing_at(name: str, module: Module, provider: ProgramProvider) -> str:
    backend, options = provider.backend, provider.options
    graph_stages = ["imported", *graph_passes(backend.target, options)]
    # For each listing: the stage whose result it shows, and the printer.
    listings: dict[str, tuple[str, Callable[[Any], str]]] = {
        **{stage: (stage, lambda result: format_graph(result.graph)) for stage in graph_stages},
        "fusion": ("fusion", lambda result: format_fused(result.main)),
        "kernels": ("host", format_kernels),
        "host": ("host", format_program),
        **{form: ("host", printer) for form, printer in backend.listings().items()},
    }
    if name not in listings:
        raise Error(f"there is no stage '{name}': use one of {', '.join(listings)}")
    stage, printer = listings[name]
    return printer(compile_module(module, backend, options, until=stage))
