"""Runs a case on anyshape and on onnxruntime, and shrinks a case on which they differ."""

from __future__ import annotations

import copy
import functools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from fences import fenced
from onnx import helper

import anyshape
from anyshape.frontends.onnx import OnnxSource
from anyshape.primitives import BrokenAssumptionError, interpret
from fuzz import oracle
from fuzz.cases import Case, case_of
from fuzz.live import LiveSource
from fuzz.precision import difference
from fuzz.sketch import Sketch, onnx_type
from fuzz.tensors import Tensor


class Native:
    def __init__(
        self, model: onnx.ModelProto, target="cpu", general=False, precision="full"
    ) -> None:
        self.precision = precision
        # Two unequal axes of one name send every call to the general program.
        self._extra = {"one": np.zeros(1, bool), "two": np.zeros(2, bool)} if general else {}
        model = copy.deepcopy(model)
        for name in self._extra:
            model.graph.input.append(helper.make_tensor_value_info(name, onnx_type(bool), ["same"]))
        self._model = anyshape.compile(
            self._source_of(model), target=target, threads=2, precision=precision
        )

    def _source_of(self, model: onnx.ModelProto):
        return model

    def __call__(self, feed: oracle.Feed) -> list[np.ndarray]:
        return list(self._model(feed | self._extra).values())

    @property
    def compilations(self) -> int:
        return self._model.stats.compilations


class Live(Native):
    def _source_of(self, model: onnx.ModelProto):
        source = LiveSource(model)
        self._extra["table"] = source.table
        return source


@functools.cache
def _stand_in():
    from devices import stand_in  # it needs Triton

    return stand_in.install()


class Triton(Native):
    """The GPU's program, on the stand-in for its driver, which runs Triton's interpreter."""

    def __init__(self, model: onnx.ModelProto, target=None, **options) -> None:
        self._faults = _stand_in().faults
        self._faults.clear()
        super().__init__(model, "cuda", **options)

    def __call__(self, feed: oracle.Feed) -> list[np.ndarray]:
        try:
            return super().__call__(feed)
        finally:  # the driver's error code would hide the cause
            assert not self._faults, self._faults[0]


class Interpreter:
    """The front end and the NumPy interpreter alone: what fails here is no back-end fault."""

    precision = "full"

    def __init__(self, model: onnx.ModelProto, target="cpu", general=False, precision=None) -> None:
        self._source = OnnxSource(model)
        self._module = self._source.to_module(general=general)
        self.compilations = 1

    def __call__(self, feed: oracle.Feed) -> list[np.ndarray]:
        try:
            return interpret(self._module, [feed[name] for name in self._module.input_names])
        except BrokenAssumptionError:
            self.compilations = 2
            general = self._source.to_module(general=True)
            return interpret(general, [feed[name] for name in general.input_names])


ENGINES = {"native": Native, "live": Live, "triton": Triton, "interpreter": Interpreter}
Engine = Callable[[onnx.ModelProto], Native | Interpreter]


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None
    compilations: int = 0


def compare(
    case: Case,
    expected: list[list[np.ndarray]],
    engine: Engine,
    doubtful: Sequence[oracle.Feed] = (),
) -> Verdict:
    """A `doubtful` feed must give the interpreter's shapes, unless the interpreter refuses it.

    Compiled code may accept more, since it never reads an index whose element nothing uses.
    """
    where = "compiling"
    try:
        run = engine(case.model)
        results = []
        for number, feed in enumerate(case.feeds):
            where = f"feed {number}"
            copies = {name: fenced(x, (len(name) + number) % 3 > 0) for name, x in feed.items()}
            results.append(run(copies))
            if any(copies[name].tobytes() != feed[name].tobytes() for name in feed):
                return Verdict(f"{where}: an input was written to")
        compilations = run.compilations
        reference = Interpreter(case.model) if doubtful else None
        for whole in doubtful:
            feed = {name: fenced(whole[name]) for name in case.feeds[0]}
            where = "with " + ", ".join(f"{name}{list(x.shape)}" for name, x in feed.items())
            got, want = _shapes_or_refusal(run, feed), _shapes_or_refusal(reference, feed)
            if isinstance(want, list) and got != want:
                return Verdict(f"{where}: {got}, not {want}")
    except Exception:
        return Verdict(f"{where}: {traceback.format_exc(limit=-6).strip()}")
    # Only now, so that a call that overwrites an earlier result is caught too.
    for number, (gots, wants) in enumerate(zip(results, expected, strict=True)):
        for x, got, want in zip(case.outputs, gots, wants, strict=True):
            if how := difference(got, want, x, number, run.precision):
                return Verdict(f"feed {number}: {x.name} {how}")
    return Verdict(None, compilations)


def _shapes_or_refusal(run, feed: oracle.Feed) -> list[tuple[int, ...]] | anyshape.InputError:
    try:
        return [y.shape for y in run(feed)]
    except anyshape.InputError as error:
        return error


def shrink(
    g: Sketch, outputs: list[Tensor], engine: Engine, doubtful: Sequence[oracle.Feed] = ()
) -> tuple[Case, str]:
    """The graph up to the first node that differs or, failing that, with the fewest outputs."""

    def fault(outputs: list[Tensor]) -> str | None:
        expected = list(map(list, zip(*(x.values for x in outputs), strict=True)))
        return compare(case_of(g, outputs), expected, engine, doubtful).fault

    for node in case_of(g, outputs).model.graph.node:
        results = [g.tensors[name] for name in node.output]
        if found := fault(results):
            return case_of(g, results), found
    for x in list(outputs):
        if len(outputs) > 1 and fault(rest := [y for y in outputs if y is not x]):
            outputs = rest
    return case_of(g, outputs), fault(outputs) or "it does not fail every time"


def describe(g: Sketch, case: Case) -> str:
    """The graph, with each tensor's shape in every feed."""

    def tensor(name: str) -> str:
        x = g.tensors[name]
        sizes = ("|".join(map(str, dim if len(set(dim)) > 1 else dim[:1])) for dim in x.shape)
        return f"{name}: {x.dtype}[{', '.join(sizes)}]"

    graph = case.model.graph
    lines = [f"opset {g.opset}"]
    for each in graph.input:
        names = [dim.dim_param or dim.dim_value or "?" for dim in each.type.tensor_type.shape.dim]
        lines.append(f"{tensor(each.name)} = input{names}")
    for each in graph.initializer:
        value = g.tensors[each.name].values[0]
        lines.append(f"{tensor(each.name)} = {value.tolist() if value.size <= 8 else '...'}")
    for node in graph.node:
        call = onnx.printer.to_text(node).strip().partition(" = ")[2]
        call = call if node.op_type != "Constant" or len(call) < 100 else "Constant ..."
        lines.append(f"{', '.join(map(tensor, node.output))} = {call}")
    return "\n".join([*lines, f"return {', '.join(x.name for x in case.outputs)}"])
