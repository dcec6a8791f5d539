"""Parses model files."""

from __future__ import annotations

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from anyshape.errors import ModelError
from anyshape.frontends.model_files import ModelFiles
from anyshape.frontends.onnx import wire
from anyshape.runtime.container import MAGIC, SMALLEST_MAPPED_FILE


def external_files(model: onnx.ModelProto) -> set[str]:
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def read_model(files: ModelFiles, maps_weights: bool = False) -> onnx.ModelProto:
    """With `maps_weights`, the weights of a large file become external data in that same file."""
    path = files.path
    try:
        whole = memoryview(files.read(path.name))
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}") from None
    is_large = len(whole) >= SMALLEST_MAPPED_FILE and path.is_file()
    try:
        maps_weights = maps_weights and is_large and whole[: len(MAGIC)] != MAGIC
        data = wire.without_weights(whole, path.name) if maps_weights else bytes(whole)
    except ValueError:
        raise ModelError(f"'{path}' is not an ONNX model, or is cut short") from None
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"'{path}' is a Git LFS pointer, not an ONNX model: run git lfs pull")
    return parse_model(data, f"'{path}'")


def parse_model(data: bytes, label: str) -> onnx.ModelProto:
    if data.startswith(MAGIC):
        raise ModelError(f"{label} is a saved anyshape model, where an ONNX model is needed")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        raise ModelError(f"{label} is not an ONNX model, or is cut short") from None
    if not model.HasField("graph"):
        raise ModelError(f"{label} is not an ONNX model: it holds no graph")
    return model
