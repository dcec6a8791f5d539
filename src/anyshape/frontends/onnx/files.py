"""Finds and parses model files."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from anyshape.errors import ModelError
from anyshape.frontends.onnx import wire

_HUB_SCHEME = "hf://"
# A mapped file must not be overwritten while it is in use, so a small one is copied instead.
_SMALLEST_MAPPED_FILE = 16 << 20


def locate(source: str) -> Path:
    """The file at a path or at `hf://owner/repo[@revision]/file.onnx`. Links are not resolved."""
    return _download(source) if source.startswith(_HUB_SCHEME) else Path(source).absolute()


def fetch_external_data(source: str, model: onnx.ModelProto) -> None:
    """Downloads the files that a model on the Hugging Face Hub keeps its weights in."""
    if source.startswith(_HUB_SCHEME):
        entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
        folder, _, own_name = source.rpartition("/")
        for location in {entry.value for entry in entries if entry.key == "location"} - {own_name}:
            _download(f"{folder}/{location}")


def _download(address: str) -> Path:
    parts = address.removeprefix(_HUB_SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts) or ".." in parts[2].split("/"):
        raise ModelError(f"'{address}' is not of the form hf://owner/repo/file.onnx")
    from huggingface_hub import hf_hub_download

    repo, _, revision = parts[1].partition("@")
    try:
        return Path(hf_hub_download(f"{parts[0]}/{repo}", parts[2], revision=revision or None))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        reason = " ".join(str(error).split())
        raise ModelError(f"cannot download '{address}': {reason}") from error


def read_model(path: Path, maps_weights: bool = False) -> onnx.ModelProto:
    """With `maps_weights`, the weights of a large file become external data in that same file."""
    try:
        maps_weights = maps_weights and path.stat().st_size >= _SMALLEST_MAPPED_FILE
        data = _without_weights(path) if maps_weights else path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}") from None
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"'{path}' is a Git LFS pointer, not an ONNX model: run git lfs pull")
    return parse_model(data, f"'{path}'")


def _without_weights(path: Path) -> bytes:
    try:
        return wire.without_weights(map_file(path), path.name)
    except ValueError:
        raise ModelError(f"'{path}' is not an ONNX model, or is cut short") from None


def map_file(path: Path) -> memoryview:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def parse_model(data: bytes, label: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        raise ModelError(f"{label} is not an ONNX model, or is cut short") from None
    if not model.HasField("graph"):
        raise ModelError(f"{label} is not an ONNX model: it holds no graph")
    return model
