"""Recognises groups that would lower to the same kernel, so that twelve layers are lowered once."""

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
    """A group's kernel, in terms that fit every group of its key."""

    kernel: Kernel | None
    buffers: tuple[Buffer, ...]  # as `structural_key` lists them
    wasted: tuple[int, ...]  # the positions of the members that had better be stored


def structural_key(
    group: Group, members: Sequence[Value], storage: Materialization, *classes: Set[Value]
) -> tuple[Hashable, tuple[Buffer, ...]]:
    """All that lowering can see of `group`, and the buffers that its kernel may touch."""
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
