"""Access analysis: how index expressions depend on loop axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from anyshape.dims import Atom, Call, Size, atoms_of, split_linear, terms_of
from anyshape.dims.expr import from_terms
from anyshape.dims.functions import map_atoms
from anyshape.loops.terms import Indirect, axes_of
from anyshape.loops.views import Axis

LONGEST_STRIDE = 9  # up to this, whole vectors and shuffles are faster than a gather


def is_local(atom: Atom) -> bool:
    """Whether only a kernel can know `atom`. The host passes in all others."""
    return not {Axis, Indirect}.isdisjoint(map(type, atom.symbols))


def local_calls(size: Size) -> Iterator[Call]:
    """The calls in `size` that a kernel evaluates, each after those inside it."""
    for atom in atoms_of(size):
        if isinstance(atom, Call) and is_local(atom):
            for argument in atom.args:
                yield from local_calls(argument)
            yield atom


def local_part(size: Size) -> Size:
    """The terms of `size` that change within a kernel."""
    return from_terms(term for term in terms_of(size) if any(map(is_local, term[0])))


def is_plain(size: Size) -> bool:
    """Whether `size` is a polynomial in the axes: it divides none of them, and loads nothing."""
    return all(isinstance(atom, Axis) or not is_local(atom) for atom in atoms_of(size))


def linear_in(size: Size, axis: Axis) -> tuple[Size, Size] | None:
    """`(stride, base)` with `size == stride*axis + base`, if neither depends on `axis`."""
    parts = split_linear(size, axis)
    return parts if parts and axis not in axes_of(parts) else None


def with_axes(size: Size, positions: Mapping[Axis, Size]) -> Size:
    """A plain `size` at these `positions`. The atoms that the host passes in stay as they are."""
    return map_atoms(size, lambda x: positions.get(x, x.size) if isinstance(x, Axis) else x.size)


def stride_along(size: Size, axis: Axis) -> Size | None:
    parts = linear_in(size, axis)
    return parts[0] if parts else None


def is_flag(size: Size) -> bool:
    """Whether `size` is the stride, 0 or 1, of a broadcast that is decided at run time."""
    if isinstance(size, int):
        return size in (0, 1)
    return (
        len(size.terms) == 1
        and size.terms[0][1] == 1
        and all(
            isinstance(atom, Call) and atom.function == "if_zero" and set(atom.args[1:]) == {0, 1}
            for atom in atoms_of(size)
        )
    )


def is_contiguous(offset: Size, axis: Axis) -> bool:
    """Whether a step along `axis` stays at an element or moves to the next."""
    parts = linear_in(offset, axis)
    return parts is not None and is_flag(parts[0])
