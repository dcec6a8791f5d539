"""Makes an ONNX model's constants live parameters, as a PyTorch module's weights are."""

from __future__ import annotations

import dataclasses
import zlib

import numpy as np
from fences import fenced

from anyshape.frontends.onnx import OnnxSource
from anyshape.graph import TensorType, Value
from anyshape.passes.rewrite import rewrite
from anyshape.primitives.sources import Constant, Parameter

_ROOM = 256  # the table's length is declared before any constant is known
_TABLE = TensorType(np.dtype(np.int64), (_ROOM,))


class LiveSource(OnnxSource):
    """Each call must pass `table`. Most scalars stay constants, or no pattern would match."""

    def __init__(self, model) -> None:
        super().__init__(model)
        self.table = np.zeros(_ROOM, np.int64)
        self._arrays: dict[object, tuple[int, np.ndarray]] = {}

    def signature(self, shapes=None):
        return {**super().signature(shapes), "table": _TABLE}

    def to_module(self, **options):
        module = super().to_module(**options)
        graph = rewrite(module.graph, lambda _: self._rule)
        graph.inputs.append(Value(_TABLE, name="table"))
        types = [TensorType(x.dtype, x.shape) for _, x in self._arrays.values()]
        return dataclasses.replace(
            module,
            graph=graph,
            input_names=(*module.input_names, "table"),
            input_types=(*module.input_types, _TABLE),
            parameters=tuple(types),
        )

    def _rule(self, b, node, operands):
        if not isinstance(node.op, Constant) or len(self._arrays) == _ROOM:
            return None
        array = node.op.array
        key = array.dtype, array.shape, array.tobytes()
        choice = zlib.crc32(key[-1])
        if choice % 8 >= (7 if array.size > 1 else 1):
            return None
        if key not in self._arrays:
            self._arrays[key] = len(self._arrays), fenced(array, at_end=choice % 3 > 0)
        number, copy = self._arrays[key]
        self.table[number] = copy.ctypes.data
        return b.emit(Parameter(number, node.results[0].type))
