"""Reads and parses ONNX model files."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.model_files import ModelFiles
from anyshape.frontends.onnx import wire
from anyshape.frontends.onnx.tensors import stored_tensors
from anyshape.storage.container import MAGIC, SMALLEST_MAPPED_FILE
from anyshape.storage.file_types import SIGNATURE_BYTES, describe_file


def external_files(model: onnx.ModelProto) -> Iterator[str]:
    """Yields the names of the external data files, with repeats.

    It is lazy, since only a model on the Hub needs the walk.
    """
    for tensor, _ in stored_tensors(model):
        yield from (str(entry.value) for entry in tensor.external_data if entry.key == "location")


def read_model(files: ModelFiles, maps_weights: bool = False) -> onnx.ModelProto:
    """With `maps_weights`, the weights of a large file become external data in that same file."""
    path = files.path
    try:
        whole = memoryview(files.read(path.name))
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}") from None
    except ValueError as error:  # no path has a null byte
        raise ModelError(f"cannot read '{path}': {error}") from None
    is_large = len(whole) >= SMALLEST_MAPPED_FILE and path.is_file()
    try:
        maps_weights = maps_weights and is_large and whole[: len(MAGIC)] != MAGIC
        data = wire.without_weights(whole, path.name) if maps_weights else bytes(whole)
    except ValueError:
        raise _refusal(bytes(whole[:SIGNATURE_BYTES]), f"'{path}'") from None
    return parse_model(data, f"'{path}'")


def parse_model(data: bytes, label: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise UnsupportedError(f"{label} nests its subgraphs too deeply to be read") from None
        raise _refusal(data[:SIGNATURE_BYTES], label) from None
    if not model.HasField("graph"):
        raise _refusal(data[:SIGNATURE_BYTES], label, "it holds no graph")
    return model


def _refusal(start: bytes, label: str, reason: str = "it is cut short or damaged") -> ModelError:
    if start.startswith(MAGIC):
        return ModelError(f"{label} is a saved anyshape model, where an ONNX model is needed")
    return ModelError(f"{label} is not an ONNX model: {describe_file(start) or reason}")
