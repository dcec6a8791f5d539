"""The first steps of main: they read the inputs' sizes and check them against the declared ones."""

from __future__ import annotations

from anyshape import dims
from anyshape.dims import Size, Symbol
from anyshape.graph import Module
from anyshape.host.program import Read, ReadTable
from anyshape.host.scope import Scope
from anyshape.primitives.base import numbers
from anyshape.runtime.image import FailureReport, Port, Witness

# For each symbol, the inputs and axes that have it as their size.
InputAxes = dict[Symbol, list[tuple[str, int]]]


def bind_inputs(scope: Scope, module: Module) -> InputAxes:
    """Adds a port for each input to the layout."""
    ports, axes_of = scope.layout.inputs, InputAxes()
    for declared in module.input_types:
        cell = scope.new_cells(1 + len(declared.shape))
        ports.append(Port(declared.dtype, cell, tuple(range(cell + 1, scope.layout.cells))))
    agreements: list[tuple[Size, FailureReport]] = []
    for name, declared, port in zip(module.input_names, module.input_types, ports, strict=True):
        scope.steps.append(Read(port.cell, port.cell))
        origin = f"input {name!r}"
        for axis, (size, cell) in enumerate(zip(declared.shape, port.size_cells, strict=True)):
            symbol = dims.as_atom(size)
            if isinstance(symbol, Symbol):
                axes_of.setdefault(symbol, []).append((name, axis))
                if not scope.knows(symbol):
                    scope.bind(symbol, cell)
                    continue
            actual = Symbol.named(f"cell {cell}")
            scope.bind(actual, cell)
            truth, witness = dims.eq(actual.size, size).truth, Witness("", cell, ((name, axis),))
            if isinstance(symbol, Symbol):
                first = Witness("", scope.cell(size), (axes_of[symbol][0],))
                text = f"the model gives two axes the same name, {symbol}"
                report = FailureReport(origin, text, (first, witness), (), True, True)
                agreements.append((truth, report))
            else:
                scope.check(truth, FailureReport(origin, f"expected {declared}", (witness,)))
    for truth, report in agreements:  # last, since a call that breaks one is not refused
        scope.check(truth, report)
    return axes_of


def bind_parameters(scope: Scope, module: Module) -> int:
    """Reads the table of the parameters' addresses into cells, and returns the first of those."""
    first, count = scope.new_cells(len(module.parameters)), len(module.parameters)
    scope.layout.parameter_bytes = numbers([declared.bytes for declared in module.parameters])
    if count:
        scope.steps.append(ReadTable(first, scope.layout.inputs[-1].cell, count))
    return first
