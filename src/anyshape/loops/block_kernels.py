"""The matmul and attention kernels of devices, which load whole blocks straight from memory.

A hook is a nest of one store to a private buffer. Only the stored value matters: the back end
evaluates it for a block of the hook's axes.
"""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.loops.kernels import Kernel, Nest
from anyshape.loops.terms import Buffer
from anyshape.loops.views import Axis


@dataclass(frozen=True)
class BlockMatmulKernel(Kernel):
    """`epilogue(a @ b)` for each point of `batch`. The epilogue loads `a @ b` from `tile`."""

    batch: tuple[Axis, ...]
    row: Axis
    column: Axis
    inner: Axis
    a: Nest
    b: Nest
    epilogue: Nest
    tile: Buffer

    @property
    def private(self) -> tuple[Buffer, ...]:
        return self.tile, *(hook.stores[0].buffer for hook in (self.a, self.b))


@dataclass(frozen=True)
class BlockAttentionKernel(Kernel):
    """`epilogue(weigh(q @ k.T) @ v)` for each point of `batch`.

    `weigh` loads from `scores` at the position of a key, and `epilogue` from `tile`. `visible`
    gives each row the end of the keys whose weights may be other than 0.
    """

    batch: tuple[Axis, ...]
    row: Axis
    key: Axis
    column: Axis
    depth: Axis
    q: Nest
    k: Nest
    v: Nest
    weigh: Nest
    epilogue: Nest
    scores: Buffer
    tile: Buffer
    visible: Nest | None

    @property
    def private(self) -> tuple[Buffer, ...]:
        hooks = filter(None, (self.q, self.k, self.v, self.weigh, self.visible))
        return self.scores, self.tile, *(hook.stores[0].buffer for hook in hooks)
