"""The machine that code is generated for."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

from anyshape.errors import Error

_X86_ALWAYS = "64bit cmov mmx".split()
_X86_BASE = "cx8 fxsr sse sse2".split()
_X86_V2 = [*_X86_BASE, *"cx16 popcnt sse3 ssse3 sse4.1 sse4.2".split()]
_X86_V3 = [*_X86_V2, *"avx avx2 bmi bmi2 f16c fma lzcnt movbe".split()]
_X86_V4 = [*_X86_V3, *"avx512f avx512bw avx512cd avx512dq avx512vl".split()]

# LLVM's names for CPUs, by the instructions that all of them have.
_NAMED_CPUS = {
    "x86-64": _X86_BASE,
    "x86-64-v2 nehalem westmere sandybridge ivybridge": _X86_V2,
    "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3": _X86_V3,
    "alderlake raptorlake meteorlake": [*_X86_V3, "avxvnni"],
    "x86-64-v4 skylake-avx512": _X86_V4,
    "cascadelake cooperlake icelake-client icelake-server tigerlake sapphirerapids emeraldrapids "
    "graniterapids znver4 znver5": [*_X86_V4, "avx512vnni"],
    "cortex-a72": ["neon"],
    "cortex-a76 cortex-a78 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 apple-m1 "
    "apple-m2 apple-m3 apple-m4": ["neon", "dotprod"],
}
_PLAIN_ARM_CPUS = ("generic", "cortex-a72")
HALF_CONVERSIONS = ("f16c", "neon")
_DEFAULT_CACHE_BYTES = 512 * 1024


@dataclass(frozen=True)
class Device:
    """An accelerator that runs the kernels, while a CPU runs the host program."""

    name: str  # such as "sm_90" or "ascend910b"
    cores: int
    buffer_bytes: int  # what one program may have of on-chip memory

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith("sm_")


@dataclass(frozen=True)
class TargetMachine:
    triple: str
    cpu: str
    features: frozenset[str]  # the instruction sets that it has
    lacks: frozenset[str] = frozenset()  # features that its name implies, but that are turned off
    cache_bytes: int = _DEFAULT_CACHE_BYTES  # the largest cache that one core has to itself
    device: Device | None = None

    @property
    def key(self) -> str:
        """The whole description as text, which is the same in every process."""
        fields = vars(self).values()
        return repr([sorted(each) if isinstance(each, frozenset) else each for each in fields])

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.features & {"avx512f", "neon"} else 16

    @property
    def converts_halves(self) -> bool:
        return not self.features.isdisjoint(HALF_CONVERSIONS)

    def lanes(self, element_bytes: int) -> int:
        return self.vector_bytes // element_bytes

    @property
    def runs_here(self) -> bool:
        host = host_target()
        if "neon" in self.features and self.cpu not in (host.cpu, *_PLAIN_ARM_CPUS):
            return False  # LLVM does not list every feature of an Arm CPU
        return self.triple == host.triple and self.features <= host.features


@functools.cache
def host_target() -> TargetMachine:
    from llvmlite import binding

    triple = binding.get_process_triple()
    try:
        flags = dict(binding.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask every operating system
        flags = {}
    if not triple.startswith("x86_64"):
        flags["neon"] = True
        if _has_dot_products(triple):
            flags["dotprod"] = True
    has = frozenset(name for name, present in flags.items() if present)
    return TargetMachine(
        triple, binding.get_host_cpu_name(), has, frozenset(flags) - has, _cache_bytes()
    )


def driving(device: Device) -> TargetMachine:
    """Returns the baseline CPU of this machine's architecture, with `device` attached."""
    host = host_target()
    if "neon" in host.features:
        return TargetMachine(host.triple, "generic", frozenset(["neon"]), device=device)
    return TargetMachine(host.triple, "x86-64", frozenset(_X86_BASE), device=device)


def _has_dot_products(triple: str) -> bool:
    """LLVM does not always report Arm's dot instructions. Every Arm Mac has them."""
    with contextlib.suppress(OSError):
        return "asimddp" in Path("/proc/cpuinfo").read_text().split()
    return "darwin" in triple


def _cache_bytes() -> int:
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(text.strip().removesuffix("K")) * 1024
    except (OSError, ValueError):
        return _DEFAULT_CACHE_BYTES


def resolve_target(name: str) -> TargetMachine:
    """`cpu` is this machine; `cpu:<LLVM's name for a CPU>` is another."""
    host = host_target()
    if name == "cpu":
        return host
    kind, _, cpu = name.partition(":")
    for names, features in _NAMED_CPUS.items():
        if kind == "cpu" and cpu in names.split():
            native = ("neon" in features) == ("neon" in host.features)
            foreign = f"{'aarch64' if 'neon' in features else 'x86_64'}-unknown-linux-gnu"
            triple = host.triple if native else foreign
            if not native or "neon" in features:
                return TargetMachine(triple, names.split()[0], frozenset(features))
            # To LLVM a name implies more, and code must use only what `runs_here` checks.
            lacks = (host.features | host.lacks).difference(features, _X86_ALWAYS)
            return TargetMachine(triple, cpu, frozenset(features), lacks)
    if name == f"cpu:{host.cpu}":
        return host
    known = ", ".join(" ".join(_NAMED_CPUS).split())
    raise Error(f"unknown target '{name}': use 'cpu', 'cuda', or 'cpu:' and one of {known}")
