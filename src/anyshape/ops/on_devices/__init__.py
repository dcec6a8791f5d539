"""The operators' kernels for GPUs and NPUs."""

from anyshape.ops.on_devices.gating import write_gating
from anyshape.ops.on_devices.grouped_product import write_grouped_matmul
from anyshape.ops.on_devices.routing import write_routing
from anyshape.ops.on_devices.scatter import write_gradient, write_mean
from anyshape.ops.on_devices.unpermute import write_unpermute

__all__ = [
    "write_gating",
    "write_gradient",
    "write_grouped_matmul",
    "write_mean",
    "write_routing",
    "write_unpermute",
]
