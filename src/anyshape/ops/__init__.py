"""Operators that are called directly, on arrays. Each compiles once for each rank and dtype."""

from anyshape.ops.experts.definition import moe_block
from anyshape.ops.gathering.definition import gather
from anyshape.ops.gating.definition import moe_gating_top_k
from anyshape.ops.grouped_gemm.definition import grouped_matmul
from anyshape.ops.routing.definition import moe_init_routing
from anyshape.ops.scatter.counts import scatter_count
from anyshape.ops.scatter.gradient import scatter_mean_grad
from anyshape.ops.scatter.mean import scatter_mean
from anyshape.ops.unpermute import gradient as _registered  # noqa: F401
from anyshape.ops.unpermute.definition import moe_unpermute

__all__ = [
    "gather",
    "grouped_matmul",
    "moe_block",
    "moe_gating_top_k",
    "moe_init_routing",
    "moe_unpermute",
    "scatter_count",
    "scatter_mean",
    "scatter_mean_grad",
]
