"""The back end of the targets `cuda` and `cuda:sm_NN`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.errors import Error
from anyshape.runtime.cuda.abi import CudaImage
from anyshape.runtime.cuda.arrays import as_argument
from anyshape.runtime.cuda.driver import Gpu, driver
from anyshape.runtime.cuda.executable import CudaExecutable
from anyshape.target import Device, driving

if TYPE_CHECKING:
    from anyshape.host.program import Program

# The multiprocessors of a typical part, which only guide the tiling; a program's shared KiB.
_ARCHITECTURES = {
    "sm_80": (108, 163),
    "sm_86": (82, 99),
    "sm_87": (16, 163),
    "sm_89": (128, 99),
    "sm_90": (132, 227),
    "sm_100": (148, 227),
    "sm_120": (170, 99),
}
_OLDEST = 80  # that Triton compiles for


class CudaBackend:
    """`cuda` is the current GPU. With an architecture, compiling needs none."""

    def __init__(self, name: str, gpu: Gpu | None = None) -> None:
        self.name, self._given_gpu = name, gpu
        _, has_architecture, architecture = name.partition(":")
        if not has_architecture:
            device = self.gpu.device
        elif architecture in _ARCHITECTURES:
            cores, kibibytes = _ARCHITECTURES[architecture]
            device = Device(architecture, cores, kibibytes * 1024)
        else:
            known = ", ".join(_ARCHITECTURES)
            raise Error(f"unknown target '{name}': use 'cuda', or 'cuda:' and one of {known}")
        if int(device.name[3:]) < _OLDEST:
            raise Error(
                f"the GPU is {device.name}, but the target 'cuda' needs sm_{_OLDEST} or later"
            )
        self.device, self.target = device, driving(device)

    @functools.cached_property
    def gpu(self) -> Gpu:
        try:
            return self._given_gpu or driver().gpu()
        except Error as error:
            raise Error(f"cannot run the target '{self.name}': {error}") from None

    @property
    def code_key(self) -> str | None:
        return f"{self.target.triple} {self.device}"

    def check_runs_here(self) -> None:
        if (here := self.gpu.device.name) != self.device.name:
            raise Error(f"cannot run the target '{self.name}': the GPU is {here}")

    def generate(self, program: Program) -> CudaImage:
        from anyshape.backends.triton.codegen import build_image

        return build_image(program, self.target)

    def listings(self) -> dict[str, Callable[[Program], str]]:
        from anyshape.backends.triton.codegen import format_routines

        return {"triton": functools.partial(format_routines, device=self.device)}

    def load(self, image: CudaImage, threads: int) -> CudaExecutable:
        return CudaExecutable(image, self.gpu)

    def argument(self, name: str, given: Any, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> Any:
        return as_argument(self.gpu, name, given, dtype, shape)
