"""The lowerings of ATen operators, by family. Importing this package fills the registry."""

from anyshape.frontends.aten.operators import (
    attention,
    complex_numbers,
    control,
    creation,
    indexing,
    matmul,
    norms,
    pointwise,
    recurrent,
    reductions,
    resizing,
    sizes,
    training,
    views,
    windows,
)

__all__ = [
    "attention",
    "complex_numbers",
    "control",
    "creation",
    "indexing",
    "matmul",
    "norms",
    "pointwise",
    "recurrent",
    "reductions",
    "resizing",
    "sizes",
    "training",
    "views",
    "windows",
]  # fmt: skip
