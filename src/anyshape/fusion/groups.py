"""Fusion groups, and the lowering of those without a template to kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anyshape import dims
from anyshape.dims import Shape, Size, flatten
from anyshape.fusion.domains import nest_over
from anyshape.fusion.elements import Elements
from anyshape.graph import Value
from anyshape.loops import (
    Axis,
    Kernel,
    LoopKernel,
    Nest,
    Store,
    Term,
)
from anyshape.loops.kernels import MOST_NESTS
from anyshape.primitives.base import Standalone
from anyshape.primitives.views import Concat
from anyshape.target import TargetMachine


@dataclass(frozen=True)
class Group:
    """The work of one kernel: it stores `roots`, and inlines their unmaterialized producers."""

    roots: tuple[Value, ...]

    def kernel(self, elements: Elements, target: TargetMachine) -> Kernel:
        raise NotImplementedError


def store_of(
    elements: Elements, root: Value, index: Shape, value: Term, axes: Sequence[Axis]
) -> Store:
    memory = elements.memory
    return elements.terms.store(
        memory.buffer(root), flatten(index, memory.strides(root)), value, axes
    )


@dataclass(frozen=True)
class LoopGroup(Group):
    """Roots of one shape, computed in one loop nest."""

    def kernel(self, elements: Elements, target: TargetMachine) -> Kernel:
        def body(index: Shape, axes: tuple[Axis, ...]) -> list[Store]:
            elements.forget()
            return [store_of(elements, r, index, elements.at(r, index), axes) for r in self.roots]

        return LoopKernel((nest_over(elements.terms, self.roots[0].shape, body),))


@dataclass(frozen=True)
class ConcatGroup(Group):
    """A concatenation with one nest for each operand, so that no element needs a condition."""

    def kernel(self, elements: Elements, target: TargetMachine) -> Kernel:
        (root,) = self.roots
        assert isinstance(root.op, Concat)
        along = root.op.axis

        pieces = [piece for piece in root.operands if 0 not in piece.shape]
        # Many nests are launched one by one. They share code if their places are arguments.
        hide = dims.opaque if len(pieces) > MOST_NESTS else lambda size: size
        buffer = elements.memory.buffer(root)
        strides = [n if isinstance(n, int) else hide(n) for n in elements.memory.strides(root)]

        def nest(piece: Value, start: Size) -> Nest:
            def body(index: Shape, axes: tuple[Axis, ...]) -> list[Store]:
                elements.forget()
                offset = flatten(index, strides) + start * strides[along]
                return [elements.terms.store(buffer, offset, elements.at(piece, index), axes)]

            return nest_over(elements.terms, piece.shape, body)

        def starts(lengths: Sequence[Size], first: Size) -> list[Size]:
            """By halves, so that the sums are neither long nor deep."""
            if not (half := len(lengths) // 2):
                return [first]
            middle = hide(first + dims.total(lengths[:half]))
            return starts(lengths[:half], first) + starts(lengths[half:], middle)

        lengths = [piece.shape[along] for piece in pieces]
        return LoopKernel(tuple(map(nest, pieces, starts(lengths, hide(0)))))


@dataclass(frozen=True)
class StandaloneGroup(Group):
    def kernel(self, elements: Elements, target: TargetMachine) -> Kernel:
        (root,) = self.roots
        assert isinstance(root.op, Standalone)
        return root.op.kernel(elements.site(root), elements.memory.buffer(root))
