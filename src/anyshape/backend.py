"""The `onnx.backend` interface. The module itself serves as a backend, as ONNX's tests expect."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from anyshape import api
from anyshape.backends.selection import runs_here
from anyshape.errors import Error, InputError, UnsupportedError
from anyshape.frontends.onnx import OnnxSource
from anyshape.frontends.source import NeedsValuesError

__all__ = ["is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "cpu", "CPU:0": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}


class BackendRep(base.BackendRep):
    def __init__(self, model: api.Model) -> None:
        self._model = model
        self._results = base.namedtupledict("Outputs", model._output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list or one array. The result is indexed by position or by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [info.name for info in self._model.inputs]
            if len(arrays) != len(names):
                raise InputError(f"the model takes {len(names)} inputs, not {len(arrays)}")
            inputs = dict(zip(names, arrays, strict=True))
        return self._results(*self._model._run(inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper() in _TARGETS and runs_here(_target_of(device))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            OnnxSource(model).convert(general=True)
        except NeedsValuesError:
            pass
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Takes `threads`, `shapes` and `strict` as `anyshape.compile` does."""
        options = {name: kwargs[name] for name in ("threads", "shapes", "strict") if name in kwargs}
        return BackendRep(api.compile(model, target=_target_of(device), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node takes {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        feed = {name: np.asarray(array) for name, array in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opsets = {node.domain: 1, "": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )
        return cls.prepare(model, device, **kwargs).run(feed)


def _target_of(device: str) -> str:
    if device.upper() not in _TARGETS:
        raise Error(f"unknown device '{device}': use 'CPU' or 'CUDA'")
    return _TARGETS[device.upper()]


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
