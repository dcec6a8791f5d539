"""The ONNX front end."""

from anyshape.frontends.onnx.inference import infer_shapes
from anyshape.frontends.onnx.source import Conversion, OnnxSource
from anyshape.frontends.source import NeedsValuesError

__all__ = ["Conversion", "NeedsValuesError", "OnnxSource", "infer_shapes"]
