"""Times another engine beside anyshape. It is imported only in a process of its own."""

from __future__ import annotations

import enum
import functools
import importlib
import importlib.util
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, Self, TypeVar

from anyshape.cli.feeds import Feed
from anyshape.cli.measuring import milliseconds_of_calls, output_errors
from anyshape.errors import Error

_TURN_SECONDS = 0.5
_SETTLING_SECONDS = 0.1  # an engine's workers spin for a while after its last call

_Result = TypeVar("_Result")
_Run = Callable[[Feed], dict[str, Any]]


class Engine(enum.StrEnum):
    onnxruntime = "onnxruntime"
    openvino = "openvino"


def check_comparable(engine: Engine, source: str, target: str) -> None:
    from anyshape.storage.container import is_container

    if source.endswith(".pt2") or is_container(source):
        raise Error(f"{engine} cannot read '{source}': --against needs an ONNX file")
    if target.partition(":")[0] != "cpu":
        raise Error(f"--against compares on the CPU, not on '{target}'")
    if not importlib.util.find_spec(engine):
        raise Error(f"{engine} is not installed: pip install {engine}")


class Peer:
    def __init__(self, engine: Engine, path: str, threads: int) -> None:
        self._model = engine, path, threads

    def __enter__(self) -> Self:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self

    def __exit__(self, *_: object) -> None:
        self._process.shutdown()

    def error_of(self, outputs: Feed, feed: Feed) -> float | None:
        """The largest among the outputs. OpenVINO also lists other names that they have."""
        theirs = {name: y for name, y in self._ask(_answer, feed).items() if name in outputs}
        return max(output_errors(outputs, theirs).values(), default=None)

    def race(
        self, call: Callable[[], object], feed: Feed, seconds: float
    ) -> tuple[list[float], list[float]]:
        """The milliseconds of `call` and of the peer. They take turns, to share any noise."""
        ours: list[float] = []
        theirs: list[float] = []
        turns = max(round(seconds / _TURN_SECONDS), 1)
        for _ in range(turns):
            time.sleep(_SETTLING_SECONDS)
            ours += milliseconds_of_calls(call, seconds / turns)
            time.sleep(_SETTLING_SECONDS)
            theirs += self._ask(_turn, feed, seconds / turns)
        return ours, theirs

    def _ask(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            return self._process.submit(_in_peer, self._model, job, *arguments).result()  # type: ignore[no-any-return]
        except BrokenExecutor:
            raise Error(f"{self._model[0]} crashed on this model") from None


def _in_peer(model: tuple[Engine, str, int], job: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return job(_opened(*model), *arguments)
    except Exception as error:  # unpickling the engine's own would import it in the parent
        raise Error(f"{model[0]} cannot run this model: {error}") from None


def _answer(run: _Run, feed: Feed) -> Feed:
    return run(feed)


def _turn(run: _Run, feed: Feed, seconds: float) -> list[float]:
    return milliseconds_of_calls(functools.partial(run, feed), seconds)


@functools.cache
def _opened(engine: Engine, path: str, threads: int) -> _Run:
    """With its defaults, but in float32, and without telemetry."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    module = importlib.import_module(engine)
    if engine is Engine.openvino:
        config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = module.Core().compile_model(path, "CPU", config)
        request = compiled.create_infer_request()
        ports = {name: at for at, port in enumerate(compiled.outputs) for name in port.names}

        def infer(feed: Feed) -> dict[str, Any]:
            outputs = request.infer(feed, share_inputs=True).to_tuple()
            return {name: outputs[at] for name, at in ports.items()}

        return infer
    module.disable_telemetry_events()
    options = module.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = module.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))
