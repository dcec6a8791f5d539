"""A functional graph as native code, with its weights live or frozen."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from anyshape.api.model import Model
from anyshape.backends.base import Backend
from anyshape.compiler import Options, checked_precision
from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.aten.archive import PARAMETER_TABLE, AtenSource
from anyshape.frontends.aten.lowering import check_support
from anyshape.frontends.source import ShapesOption
from anyshape.pytorch.capture.fragments import capture_fragment
from anyshape.pytorch.capture.functional import FunctionalGraph
from anyshape.pytorch.capture.graphs import has_effects
from anyshape.pytorch.tensors import as_array, as_tensor, host_arrays, version_of
from anyshape.runtime.system import forks


@dataclass(frozen=True)
class TorchOptions:
    frozen: bool = False
    threads: int | None = None  # or as many as torch uses
    target: str | None = None  # or the device that the tensors are on
    shapes: ShapesOption | None = None
    skip_padding: str | None = None
    precision: str = "full"

    def __post_init__(self) -> None:
        if checked_precision(self.precision) != "full":  # rounded weights are a copy
            object.__setattr__(self, "frozen", True)


class _Packed(NamedTuple):
    """A model with a copy of its weights. It keeps their memory, so no address is used twice."""

    model: Model | None
    versions: list[Any]
    watches: list[weakref.ref[torch.Tensor]]  # it is dropped when one of the weights is


class CompiledGraph:
    """Compiles in its first call. If it cannot, `refused` hears why, and PyTorch runs it."""

    _boxed_call = True

    def __init__(
        self,
        graph: FunctionalGraph,
        names: Mapping[int, str],
        options: TorchOptions,
        refused: Callable[[Exception], None],
    ) -> None:
        self._module, self._options, self._refused = graph.module, options, refused
        self._device = _device_of(graph)
        self._target = _target_for(self._device, options.target)
        # Weights in another device's memory cannot be read in place, so every call uploads them.
        is_near = options.target is None or options.target.startswith(self._device.type)
        places = set(graph.static).difference(graph.written) if is_near or options.frozen else set()
        self._fragment = fragment = capture_fragment(graph, names, places)
        check_support(fragment.program["graph"])
        self._is_empty = not fragment.program["outputs"] and not has_effects(graph.module)
        self._argument_count = len(graph.arguments)
        self._weight_places = [weight.place for weight in fragment.weights.values()]
        # By the identities of frozen weights: one graph may serve many instances of a layer.
        self._models: dict[tuple[int, ...], _Packed] = {}
        self._lock = threading.Lock()
        self.compilations = 0

    @property
    def models(self) -> list[Model]:
        return [packed.model for packed in list(self._models.values()) if packed.model]

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        fragment = self._fragment
        if self._is_empty:
            return fragment.epilogue(arguments, ())
        weights = [arguments[place] for place in self._weight_places]
        if (model := self._model_for(weights)) is None:
            return self._module(*arguments)  # type: ignore[no-any-return]
        feed = {
            name: _as_input(arguments[at], order) for name, (at, order) in fragment.inputs.items()
        }
        if weights and not self._options.frozen:
            feed[PARAMETER_TABLE] = np.array(list(map(torch.Tensor.data_ptr, weights)), np.int64)
        outputs = [
            as_tensor(y) if type(y) is np.ndarray else torch.as_tensor(y) for y in model._run(feed)
        ]
        if self._device.type != "cpu":  # without an input on the GPU, they come back to the host
            outputs = [y.to(self._device) for y in outputs]
        return fragment.epilogue(arguments, outputs)

    def prepare(self, arguments: Sequence[Any]) -> None:
        """Compiles ahead of the first call, unless torch passes it other arguments than these."""
        if not self._is_empty and len(arguments) == self._argument_count:
            self._model_for([arguments[place] for place in self._weight_places])

    def _model_for(self, weights: list[torch.Tensor]) -> Model | None:
        copied = weights if self._options.frozen else []
        key, versions = tuple(map(id, copied)), list(map(version_of, copied))
        if (packed := self._models.get(key)) and packed.versions == versions:
            return packed.model
        del packed
        with forks.held_off(), self._lock:
            models = self._models
            if key not in models or models[key].versions != versions:
                models.pop(key, None)  # the stale copy goes before the next is made
                watches = [weakref.ref(x, lambda _: models.pop(key, None)) for x in copied]
                models[key] = _Packed(self._compile(copied), versions, watches)
            return models[key].model

    def _compile(self, copied: list[torch.Tensor]) -> Model | None:
        fragment, options = self._fragment, self._options
        constants, live = dict(fragment.constants), {}
        if options.frozen:
            for (name, weight), tensor in zip(fragment.weights.items(), copied, strict=True):
                constants[name] = tensor.detach().permute(weight.order)
        else:
            live = {name: weight.type for name, weight in fragment.weights.items()}
        source = AtenSource(fragment.program, host_arrays(constants), live)
        ranks = {entry["name"]: len(entry["shape"]) for entry in fragment.program["inputs"]}
        shapes = {
            n: sizes for n, sizes in (options.shapes or {}).items() if ranks.get(n) == len(sizes)
        }
        try:
            threads = options.threads or torch.get_num_threads()
            chosen = Options.of(shapes, True, precision=options.precision)
            model = Model(source, self._target, threads, chosen)
        except ModelError as error:
            self._refused(error)
            return None
        self.compilations += 1
        return model


def _as_input(x: Any, order: list[int] | None) -> Any:
    if not isinstance(x, torch.Tensor):
        return np.array(x, np.int64)
    if order:
        x = x.permute(order)
    elif x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    return as_array(x) if x.is_cpu else x


def _device_of(graph: FunctionalGraph) -> torch.device:
    nodes = [*graph.arguments, *graph.module.graph.output_node().all_input_nodes]
    tensors = [x for node in nodes if torch.is_tensor(x := node.meta.get("val"))]
    # A scalar on the CPU may join tensors anywhere, and torch passes Python's floats as such.
    devices = {x.device for x in tensors if x.ndim or not x.is_cpu} or {torch.device("cpu")}
    if len(devices) > 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        raise UnsupportedError("its tensors are neither all on the CPU nor all on one GPU")
    return device


def _target_for(device: torch.device, target: str | None) -> Backend | str:
    if device.type == "cpu":
        return target or "cpu"
    if target and not target.startswith("cuda"):
        raise UnsupportedError(f"its tensors are on {device}: compile it with target='cuda'")
    from anyshape.backends.triton.cuda_backend import CudaBackend
    from anyshape.runtime.cuda.driver import driver

    return CudaBackend("cuda", driver().gpu(device.index))
