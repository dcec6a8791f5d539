"""The ONNX front end."""

from anyshape.frontends.onnx.context import NeedsValuesError
from anyshape.frontends.onnx.inference import infer_shapes
from anyshape.frontends.onnx.source import Conversion, OnnxSource

__all__ = ["Conversion", "NeedsValuesError", "OnnxSource", "infer_shapes"]
