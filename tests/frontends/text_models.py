"""Small ONNX models in text syntax, and ways to run them without compiling."""

import numpy as np
import onnx.parser
import onnxruntime

from anyshape.frontends.onnx import OnnxSource
from anyshape.graph import verify_graph
from anyshape.primitives import BrokenAssumptionError, interpret


def parse(text, opset=20):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    return onnx.parser.parse_model(f"{header} {text}")


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


class Interpreted:
    """Converts a model once, and again without assumptions if a call breaks one."""

    def __init__(self, model, **options):
        self._source, self._options = OnnxSource(model), options
        self.module = self._source.to_module(**options)
        self.general_calls = 0
        verify_graph(self.module.graph)

    def __call__(self, *arrays):
        try:
            return interpret(self.module, arrays)
        except BrokenAssumptionError:
            self.general_calls += 1
            return interpret(self._source.to_module(general=True, **self._options), arrays)

    @property
    def output_shapes(self):
        graph = self.module.graph
        return [[str(graph.facts.simplify(size)) for size in x.shape] for x in graph.outputs]


def reference_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
