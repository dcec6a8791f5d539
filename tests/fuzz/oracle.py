"""onnxruntime with its optimisations off, as the source of right answers."""

from __future__ import annotations

import numpy as np
import onnx
import onnxruntime
from onnx import helper

Feed = dict[str, np.ndarray]


class RefusedError(Exception):
    """onnxruntime cannot load the model, or cannot run one of the feeds."""


def model_of(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", opset)]
    version = max(helper.find_min_ir_version_for(opsets), 4)
    opsets.append(helper.make_opsetid("com.microsoft", 1))
    opsets.append(helper.make_opsetid("ai.onnx.ml", 5 if opset >= 21 else 3))
    return helper.make_model(graph, opset_imports=opsets, ir_version=version)


def answers(model: onnx.ModelProto, feeds: list[Feed]) -> list[list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_mem_reuse = False  # it would trust that dimensions of one name are equal
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return [session.run(None, feed) for feed in feeds]
    except Exception as error:  # its exceptions have no common base
        raise RefusedError(str(error)) from None
