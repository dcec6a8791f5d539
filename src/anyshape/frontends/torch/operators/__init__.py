"""The lowerings of ATen operators, by family. Importing this package fills the table."""

from anyshape.frontends.torch.operators import (
    attention,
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
    "attention", "control", "creation", "indexing", "norms", "pointwise", "products", "recurrent",
    "reductions", "resizing", "sizes", "views", "windows",
]  # fmt: skip
