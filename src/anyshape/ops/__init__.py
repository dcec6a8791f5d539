"""Operators that are called directly, on arrays. Each compiles once for each rank and dtype."""

from anyshape.ops.gathering import gather
from anyshape.ops.routing import moe_init_routing
from anyshape.ops.scatter_backward import scatter_mean_grad
from anyshape.ops.scatter_counts import scatter_count
from anyshape.ops.scatter_forward import scatter_mean

__all__ = ["gather", "moe_init_routing", "scatter_count", "scatter_mean", "scatter_mean_grad"]
