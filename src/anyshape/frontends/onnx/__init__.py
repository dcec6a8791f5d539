"""The ONNX front end."""

from anyshape.frontends.onnx.inference import infer_shapes
from anyshape.frontends.onnx.source import OnnxSource

__all__ = ["OnnxSource", "infer_shapes"]
