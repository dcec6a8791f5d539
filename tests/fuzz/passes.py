"""Interprets a case after every pass, to name the first pass that changes a result."""

from __future__ import annotations

from anyshape.backends.selection import backend_for
from anyshape.compiler import Options, compile_module, graph_passes
from anyshape.frontends.onnx import OnnxSource
from anyshape.graph import Module
from anyshape.primitives import BrokenAssumptionError, interpret
from fuzz.cases import Case
from fuzz.precision import difference


class _WrongResultError(Exception):
    pass


def first_wrong_pass(
    case: Case, expected, target: str = "cpu", general: bool = False
) -> str | None:
    """Returns the stage and how its result differs, or None if all agree with `expected`."""
    backend, seen = backend_for(target), set()

    def check(stage: str, module: Module) -> None:
        if module.graph not in seen and (fault := _fault(module, case, expected)):
            raise _WrongResultError(f"after the stage '{stage}', {fault}")
        seen.add(module.graph)

    *_, last = graph_passes(backend.target, Options())
    try:
        module = OnnxSource(case.model).to_module(general=general)
        compile_module(module, backend, observer=check, until=last)
    except _WrongResultError as error:
        return str(error)
    except BrokenAssumptionError:
        assert not general
        return first_wrong_pass(case, expected, target, general=True)
    return None


def _fault(module: Module, case: Case, expected) -> str | None:
    for number, (feed, wants) in enumerate(zip(case.feeds, expected, strict=True)):
        try:
            results = interpret(module, [feed[name] for name in module.input_names])
        except BrokenAssumptionError:
            raise
        except Exception as error:
            return f"feed {number}: {error!r}"
        for x, got, want in zip(case.outputs, results, wants, strict=True):
            if how := difference(got, want, x, number):
                return f"feed {number}: {x.name} {how}"
    return None
