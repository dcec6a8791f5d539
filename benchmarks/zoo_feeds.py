"""Random feeds of any size for the models of the zoo."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

Sizes = Mapping[str, int]


class FeedMaker:
    def __init__(self, folder: Path) -> None:
        graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
        self._inputs = {
            info.name: (
                onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type),
                [size.dim_param or size.dim_value for size in info.type.tensor_type.shape.dim],
            )
            for info in graph.input
        }
        self._rng = np.random.default_rng(0)

    def __call__(self, sizes: Sizes) -> dict[str, np.ndarray]:
        known = {**sizes, "total": sizes.get("past", 0) + sizes.get("seq", 0)}
        known |= {"batch_size": known.get("batch", 0), "sequence_length": known.get("seq", 0)}
        return {
            name: self._array(name, dtype, [known.get(size, size) for size in shape], known)
            for name, (dtype, shape) in self._inputs.items()
        }

    def _array(self, name: str, dtype: np.dtype, shape: list[int], sizes: Sizes) -> np.ndarray:
        if dtype.kind == "f":
            return np.asarray(self._rng.standard_normal(shape, np.float32), dtype)
        if name == "position_ids":
            return np.tile(np.arange(sizes["past"], sizes["total"], dtype=dtype), (shape[0], 1))
        limits = {"attention_mask": (1, 2), "token_type_ids": (0, 1)}
        return self._rng.integers(*limits.get(name, (0, sizes.get("nodes", 5000))), shape, dtype)
