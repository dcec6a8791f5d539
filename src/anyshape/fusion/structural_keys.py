"""Structural keys for the kernel cache: groups with equal keys are lowered only once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass

from anyshape.fusion.groups import Group
from anyshape.fusion.materialization import Materialization
from anyshape.graph import Value
from anyshape.loops import Buffer, Kernel
from anyshape.primitives.sources import Constant


@dataclass(frozen=True)
class Lowered:
    """An entry of the kernel cache: a kernel that fits every group with the same key."""

    kernel: Kernel | None
    buffers: tuple[Buffer, ...]  # as `structural_key` lists them
    recomputed: tuple[int, ...]  # the positions of the members to materialize


def structural_key(
    group: Group, members: Sequence[Value], storage: Materialization, *classes: Set[Value]
) -> tuple[Hashable, tuple[Buffer, ...]]:
    """A key of all that lowering reads from `group`, and the buffers that its kernel may touch."""
    buffers: dict[Buffer, int] = {}
    positions = {member: position for position, member in enumerate(members)}

    def memory(value: Value) -> Hashable:
        number = buffers.setdefault(storage.buffer(value), len(buffers))
        return value.type, storage.strides(value), number

    def described(member: Value) -> Hashable:
        if isinstance(member.op, Constant):
            return member.op.formula, memory(member)
        operands = tuple(positions[x] if x in positions else memory(x) for x in member.operands)
        return member.op, member.type, tuple(member in values for values in classes), operands

    roots = tuple((positions[root], memory(root)) for root in group.roots)
    return (type(group).__name__, roots, tuple(map(described, members))), tuple(buffers)
