"""Recognises the files that people get in place of a model."""

from __future__ import annotations

import re

SIGNATURE_BYTES = 512
LFS_POINTER = b"version https://git-lfs"
_KINDS = {
    rb"\Z": "it is empty",
    LFS_POINTER: "it is a Git LFS pointer, so run git lfs pull",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|body|\?xml|!--)": (
        "it is an HTML page, so download the file itself and not the page about it"
    ),
    rb"PK\x03\x04": "it is a zip archive, such as a PyTorch checkpoint",
    rb"\x1f\x8b": "it is compressed with gzip, so unpack it",
    rb'(?s).{4}\0{4}\{"': "it is a safetensors file, which has weights but no graph",
    rb"GGUF": "it is a GGUF file",
    rb"(?s).{4}ORTM": "it is in onnxruntime's own format",
}
_TEXT_KINDS = {
    rb'(\xef\xbb\xbf)?[\s<{"]*ir_?[vV]ersion': (
        "it is ONNX as text, so give it as a file whose name ends in .onnxtxt, .textproto or .json"
    ),
    rb'(\xef\xbb\xbf)?\s*\{\s*"': "it is JSON, such as a server's error message",
}


def describe_file(start: bytes, is_text: bool = False) -> str | None:
    """What a file is, by its first `SIGNATURE_BYTES`, if that is known and is not as expected."""
    kinds = _KINDS if is_text else _KINDS | _TEXT_KINDS
    return next((kind for pattern, kind in kinds.items() if re.match(pattern, start)), None)
