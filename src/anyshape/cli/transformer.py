"""A small transformer encoder with random weights, written as ONNX the way exporters write it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS = 1000, 512, 128, 4, 4


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = (f"t{number}" for number in itertools.count())
        self._generator = np.random.default_rng(0)

    def op(self, op_type: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or next(self._names)
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), next(self._names)))
        return str(self.constants[-1].name)

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def weights(self, *shape: int, deviation: float = 0.1, mean: float = 0) -> str:
        return self.constant(self._generator.normal(mean, deviation, shape))

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        product = self.op("MatMul", x, self.weights(inputs, outputs, deviation=inputs**-0.5))
        return self.op("Add", product, self.weights(outputs))

    def norm(self, x: str) -> str:
        return self.op("LayerNormalization", x, self.weights(WIDTH, mean=1), self.weights(WIDTH))

    def attention(self, x: str, bias: str, batch_and_seq: str) -> str:
        split = self.op("Concat", batch_and_seq, self.integers(HEADS, WIDTH // HEADS), axis=0)

        def heads(*order: int) -> str:
            y = self.op("Reshape", self.linear(x, WIDTH, WIDTH), split, allowzero=1)
            return self.op("Transpose", y, perm=order)

        scores = self.op("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1))
        scores = self.op("Mul", scores, self.constant((WIDTH // HEADS) ** -0.5))
        weights = self.op("Softmax", self.op("Add", scores, bias))
        y = self.op("Transpose", self.op("MatMul", weights, heads(0, 2, 1, 3)), perm=(0, 2, 1, 3))
        return self.linear(self.op("Reshape", y, self.op("Shape", x), allowzero=1), WIDTH, WIDTH)

    def feed_forward(self, x: str) -> str:
        return self.linear(self.op("Gelu", self.linear(x, WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH)


def build_transformer() -> onnx.ModelProto:
    """From `input_ids` and `attention_mask`, both [batch, seq], to `hidden`."""
    w = _Writer()
    batch_and_seq, seq = w.op("Shape", "input_ids"), w.op("Shape", "input_ids", start=1)
    tokens = w.op("Gather", w.weights(VOCABULARY, WIDTH), "input_ids")
    positions = w.op("Slice", w.weights(POSITIONS, WIDTH), w.integers(0), seq)
    x = w.norm(w.op("Add", tokens, positions))
    mask = w.op("Unsqueeze", "attention_mask", w.integers(1, 2))
    visible = w.op("Cast", mask, to=onnx.TensorProto.BOOL)
    bias = w.op("Where", visible, w.constant(0), w.constant(np.finfo(np.float32).min))
    for _ in range(LAYERS):
        x = w.norm(w.op("Add", x, w.attention(x, bias, batch_and_seq)))
        x = w.norm(w.op("Add", x, w.feed_forward(x)))
    w.op("Identity", x, name="hidden")
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["batch", "seq"])
        for name in ("input_ids", "attention_mask")
    ]
    hidden = helper.make_tensor_value_info(
        "hidden", onnx.TensorProto.FLOAT, ["batch", "seq", WIDTH]
    )
    graph = helper.make_graph(w.nodes, "encoder", inputs, [hidden], w.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
