"""Reads and writes ONNX model files: binary, or in the text form that their extension names."""

from __future__ import annotations

import io
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.model_files import ModelFiles
from anyshape.frontends.onnx import wire
from anyshape.frontends.onnx.tensors import decoded, stored_tensors
from anyshape.storage.container import MAGIC, SMALLEST_MAPPED_FILE, writing_atomically
from anyshape.storage.file_types import SIGNATURE_BYTES, describe_file


def external_files(model: onnx.ModelProto) -> Iterator[str]:
    """Yields the names of the external data files, with repeats.

    It is lazy, since only a model on the Hub needs the walk.
    """
    for tensor, _ in stored_tensors(model):
        yield from (str(entry.value) for entry in tensor.external_data if entry.key == "location")


def _form_of(path: Path) -> str:
    form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return form or "protobuf"


def write_model(model: onnx.ModelProto, path: Path) -> None:
    """Writes no external data."""
    data = onnx.serialization.registry.get(_form_of(path)).serialize_proto(model)
    if not path.is_file():
        path.write_bytes(data)
        return
    with writing_atomically(path.resolve(), durable=True) as file:  # it may be the only copy
        file.write(data)


def read_model(files: ModelFiles, maps_weights: bool = False) -> onnx.ModelProto:
    """With `maps_weights`, the weights of a large file become external data in that same file."""
    path = files.path
    try:
        whole = memoryview(files.read(path.name))
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}") from None
    except ValueError as error:  # no path has a null byte
        raise ModelError(f"cannot read '{path}': {error}") from None
    if (form := _form_of(path)) != "protobuf":
        return _parse_text(bytes(whole), form, f"'{path}'")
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


def _parse_text(data: bytes, form: str, label: str) -> onnx.ModelProto:
    """Takes what editors and shells write: any of Unicode's encodings, and any line ends."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        if form == "onnxtxt":  # whose serializer only adds a warning
            model = onnx.parser.parse_model(text)
        else:
            model = onnx.serialization.registry.get(form).deserialize_proto(text, onnx.ModelProto())
    except Exception as error:  # the parsers' errors share no base class
        reason = _innermost_reason(error)
        kind = describe_file(data[:SIGNATURE_BYTES], is_text=True)
        raise ModelError(
            f"{label} is not an ONNX model in the form {form}: {kind or reason}"
        ) from None
    if not model.HasField("graph"):
        raise ModelError(f"{label} is not an ONNX model: it holds no graph")
    return model


def _innermost_reason(error: BaseException) -> str:
    words = error.args[0] if isinstance(error, onnx.parser.ParseError) else error
    text = decoded(words) if isinstance(words, bytes) else str(words)
    return textwrap.shorten(re.sub(r"Failed to parse \w+ field: ", "", text), 400)


def _refusal(start: bytes, label: str, reason: str = "it is cut short or damaged") -> ModelError:
    if start.startswith(MAGIC):
        return ModelError(f"{label} is a saved anyshape model, where an ONNX model is needed")
    return ModelError(f"{label} is not an ONNX model: {describe_file(start) or reason}")
