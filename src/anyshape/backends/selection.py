"""Chooses the `Backend` for a target's name."""

from __future__ import annotations

from anyshape.backends.base import Backend
from anyshape.backends.cpu.backend import CpuBackend
from anyshape.errors import Error


def backend_for(target: str) -> Backend:
    if not isinstance(target, str):
        raise Error(f"target must be a name such as 'cpu', not {target!r}")
    if target.partition(":")[0] == "cuda":
        from anyshape.backends.triton.cuda_backend import CudaBackend

        return CudaBackend(target)
    if target.startswith("ascend"):
        from anyshape.backends.triton.ascend.backend import AscendBackend

        return AscendBackend(target)
    return CpuBackend(target)


def runs_here(target: str) -> bool:
    try:
        backend_for(target).check_runs_here()
    except Error:
        return False
    return True
