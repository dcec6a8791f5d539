"""Execution providers, which name anyshape's targets."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from anyshape.backends.base import Backend
from anyshape.backends.selection import runs_here
from anyshape.errors import Error

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TARGETS = {CUDA: "cuda", CPU: "cpu"}
# onnxruntime lists it as available, so clients pass it on, but it runs no standard operator.
_INERT_PROVIDER = "AzureExecutionProvider"


class Provider(NamedTuple):
    name: str
    device_id: int | None = None

    def target(self) -> str | Backend:
        if self.name == CPU:
            return _TARGETS[CPU]
        from anyshape.backends.triton.cuda_backend import CudaBackend
        from anyshape.runtime.cuda.driver import driver

        return CudaBackend("cuda", driver().gpu(self.device_id))

    def options(self) -> dict[str, dict[str, str]]:
        """Its own and those of the CPU, which onnxruntime always lists last."""
        own = {} if self.device_id is None else {"device_id": str(self.device_id)}
        return {self.name: own, CPU: {}}


def get_all_providers() -> list[str]:
    return list(_TARGETS)


def get_available_providers() -> list[str]:
    return [name for name in _TARGETS if _is_available(name)]


def get_device() -> str:
    return "GPU" if _is_available(CUDA) else "CPU"


def _is_available(provider: str) -> bool:
    return provider in _TARGETS and runs_here(_TARGETS[provider])


def first_available(providers: Any, provider_options: Any) -> Provider:
    """Each of `providers` is a name, or a name and its options."""
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    separate = [provider_options] if isinstance(provider_options, Mapping) else provider_options
    for position, entry in enumerate(listed):
        name, options = (entry, None) if isinstance(entry, str) else entry
        if options is None and position < len(separate or ()):
            options = separate[position]
        if _is_available(name):
            return Provider(CPU) if name == CPU else Provider(name, _gpu_number(options or {}))
        if name != _INERT_PROVIDER:
            warnings.warn(f"the provider {name!r} is not available, and is skipped", stacklevel=3)
    return Provider(CPU)


def _gpu_number(options: Mapping[str, Any]) -> int:
    from anyshape.runtime.cuda.driver import driver

    wanted = options.get("device_id")
    try:
        return driver().gpu(None if wanted is None else int(wanted)).number
    except (Error, ValueError) as error:
        raise Error(f"there is no GPU with the device_id {wanted!r}: {error}") from None
