"""The interface of onnxruntime, so that its users change one line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyshape import api
from anyshape.errors import InputError
from anyshape.runtime.image import Array


@dataclass
class SessionOptions:
    intra_op_num_threads: int = 0  # 0 takes all the cores that the process may use


class InferenceSession:
    def __init__(self, path_or_bytes: Any, sess_options: SessionOptions | None = None) -> None:
        threads = sess_options.intra_op_num_threads if sess_options else 0
        self._model = api.compile(path_or_bytes, threads=threads or None)
        self._run = self._model._run
        self._output_names = self._model._source.output_names

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """The outputs that are named, or all of them."""
        if not output_names:
            return self._run(input_feed)
        for name in output_names:
            if name not in self._output_names:
                known = ", ".join(map(repr, self._output_names))
                raise InputError(f"unknown output {name!r}: the model gives {known}")
        results = self._run(input_feed)
        return [results[self._output_names.index(name)] for name in output_names]
