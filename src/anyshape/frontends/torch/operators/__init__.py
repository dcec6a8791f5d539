"""The lowerings of ATen operators, by family. Importing this package fills the table."""

from anyshape.frontends.torch.operators import (
    attention,
    complex_numbers,
    control,
    creation,
    indexing,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    resizing,
    sizes,
    views,
    windows,
)

__all__ = [
    "attention", "complex_numbers", "control", "creation", "indexing", "norms", "pointwise",
    "products", "recurrent", "reductions", "resizing", "sizes", "views", "windows",
]  # fmt: skip
