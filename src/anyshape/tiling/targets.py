"""What an operator's tiling needs to know of a machine: its cores and their buffers."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.dims import Size, ceildiv, floordiv, total
from anyshape.errors import Error
from anyshape.runtime.system.cores import default_threads
from anyshape.target import Device, TargetMachine, resolve_target
from anyshape.tiling.threads import THREADS

_KIB = 1024
_ASCEND = {  # vector cores, bytes of unified buffer
    "ascend910b": (48, 192 * _KIB),
    "ascend910_93": (48, 192 * _KIB),
    "ascend950": (64, 248 * _KIB),
}


@dataclass(frozen=True)
class Target:
    """`buffer_bytes` is what one core has to itself: an on-chip buffer, or a CPU's cache.

    In the plan of a program for a CPU, `cores` is a symbolic size: the threads of the call.
    """

    name: str
    cores: Size
    buffer_bytes: int
    alignment: int = 32
    reserved_bytes: int = 4 * _KIB
    system_workspace_bytes: int = 0
    buffer_is_cache: bool = False

    @classmethod
    def named(cls, name: str = "cpu", cores: int | None = None) -> Target:
        """`cpu`, `cpu:<name>`, `ascend910b`, `ascend910_93` or `ascend950`."""
        if cores is not None and cores < 1:
            raise Error(f"a target needs at least one core, not {cores}")
        if name in _ASCEND:
            usual, buffer_bytes = _ASCEND[name]
            return cls(name, cores or usual, buffer_bytes, system_workspace_bytes=16 << 20)
        if name.partition(":")[0] != "cpu":
            raise Error(f"unknown target '{name}': use cpu, cpu:<name>, {', '.join(_ASCEND)}")
        return _of_cpu(name, resolve_target(name), cores or default_threads())

    @property
    def budget(self) -> int:
        """The bytes that a task's buffers may take, after rounding."""
        return self.buffer_bytes - self.reserved_bytes

    def aligned(self, size: Size) -> Size:
        return ceildiv(size, self.alignment) * self.alignment

    def allocated(self, *sizes: Size) -> Size:
        return total(map(self.aligned, sizes))

    def fitting(self, room: Size, element_bytes: int) -> Size:
        """The most elements whose aligned buffer fits in `room` bytes."""
        return floordiv(floordiv(room, self.alignment) * self.alignment, element_bytes)


def _of_cpu(name: str, machine: TargetMachine, cores: Size) -> Target:
    return Target(name, cores, machine.cache_bytes // 2, 64, buffer_is_cache=True)


@dataclass(frozen=True)
class KernelTarget:
    """What a kit operator is lowered for: a device, or else a CPU with the limits of `tiling`."""

    device: Device | None
    tiling: Target
    checks_bounds: bool

    @classmethod
    def of(cls, machine: TargetMachine, tiling: Target | None, checks_bounds: bool) -> KernelTarget:
        return cls(machine.device, tiling or _of_cpu("cpu", machine, THREADS.size), checks_bounds)
