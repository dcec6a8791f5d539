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
    rb'(\xef\xbb\xbf)?\s*\{\s*"': "it is JSON, such as a server's error message",
    rb"PK\x03\x04": "it is a zip archive, such as a PyTorch checkpoint",
    rb"\x1f\x8b": "it is compressed with gzip, so unpack it",
    rb'(?s).{4}\0{4}\{"': "it is a safetensors file, which has weights but no graph",
    rb"GGUF": "it is a GGUF file",
    rb"(?s).{4}ORTM": "it is in onnxruntime's own format",
}


def describe_file(start: bytes) -> str | None:
    """What a file is, by its first `SIGNATURE_BYTES`, if that is known."""
    return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, start)), None)
