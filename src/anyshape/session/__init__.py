"""onnxruntime's Python interface, so that its users change one line."""

from anyshape.session.binding import IOBinding
from anyshape.session.description import ModelMetadata, NodeArg
from anyshape.session.inference import InferenceSession
from anyshape.session.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from anyshape.session.providers import get_all_providers, get_available_providers, get_device
from anyshape.session.switches import (
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from anyshape.session.values import OrtValue

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession",
    "ModelMetadata", "NodeArg", "OrtValue", "RunOptions", "SessionOptions",
    "disable_telemetry_events", "enable_telemetry_events", "get_all_providers",
    "get_available_providers", "get_device", "preload_dlls", "set_default_logger_severity",
    "set_default_logger_verbosity", "set_seed",
]  # fmt: skip
