"""Decides which calls a compiled trace is valid for, sizes of 0 and 1 among them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from anyshape.errors import InputError, ModelError
from anyshape.pytorch.capture.calling import Example, ModuleCaller
from anyshape.pytorch.capture.conditions import failing, names_in, renamed
from anyshape.pytorch.capture.modules import trace_module
from anyshape.pytorch.capture.structure import MismatchError, build_arguments
from anyshape.pytorch.capture.traces import Trace
from anyshape.pytorch.comparison import behaves_alike
from anyshape.pytorch.program import TracedProgram

_MOST_SHAPES = 4096

BrokenGuards = tuple[str, ...]


class Coverage:
    """The calls that one trace serves.

    Without the `eager` module, a size of 0 or 1 is taken to be like any other.
    """

    def __init__(self, program: TracedProgram, eager: ModuleCaller | None) -> None:
        self.program, self._trace, self._eager = program, program.trace, eager
        trace = program.trace
        # By the 0/1 guards that a call breaks: the sets of conditions under which that is harmless.
        self._harmless: dict[BrokenGuards, list[list[str]]] = (
            {} if trace.has_stand_ins else {(): [[]]}
        )
        self._harmful: set[BrokenGuards] = set()
        self._accepted: set[tuple[Any, ...]] = set()
        # The trace is of contiguous inputs, whose `reshape` or `contiguous` is never a copy.
        self._minds_strides = eager is not None and (
            any(place < len(trace.convention.input_names) for place in trace.written)
            or any(node["op"] == "as_strided" for node in trace.program["graph"]["nodes"])
        )

    def is_known_to_hold(self, leaves: Sequence[Any]) -> bool:
        """Runs and traces nothing, so it needs no lock. May raise `MismatchError`."""
        if self._minds_strides and not _are_contiguous(leaves):
            return _signature(leaves, with_strides=True) in self._accepted
        if (signature := _signature(leaves)) in self._accepted:
            return True
        return self._is_harmless(*self._sizes_and_broken_guards(leaves)) and self._remember(
            signature
        )

    def accept(self, leaves: Sequence[Any]) -> bool:
        """Returns False if the module takes another path than it did in the trace.

        Raises `MismatchError` if a guard fails, and `InputError` if the module does.
        """
        sizes, broken = self._sizes_and_broken_guards(leaves)
        if not self._is_harmless(sizes, broken):
            limits = None if broken in self._harmful else self._try(leaves, broken)
            if limits is None:
                self._harmful.add(broken)
                return False
            self._harmless.setdefault(broken, []).append(limits)
        if self._eager and self._minds_strides and not _are_contiguous(leaves):
            if not behaves_alike(self.program, self._eager, leaves, is_suspect=True):
                raise InputError("the module depends on strides, so its inputs must be contiguous")
            self._remember(_signature(leaves, with_strides=True))
        return True

    def _sizes_and_broken_guards(
        self, leaves: Sequence[Any]
    ) -> tuple[dict[str, int], BrokenGuards]:
        sizes = self._trace.sizes_of(leaves)
        return sizes, failing(self._trace.zero_one_guards, sizes) if self._eager else ()

    def _is_harmless(self, sizes: Mapping[str, int], broken: BrokenGuards) -> bool:
        return any(not failing(limits, sizes) for limits in self._harmless.get(broken, ()))

    def _remember(self, signature: tuple[Any, ...]) -> bool:
        if len(self._accepted) >= _MOST_SHAPES:
            self._accepted.clear()
        self._accepted.add(signature)
        return True

    def _try(self, leaves: Sequence[Any], broken: BrokenGuards) -> list[str] | None:
        """Returns the conditions under which breaking these guards is harmless, or None."""
        assert self._eager is not None
        trace = self._trace
        branches_off = not set(broken).isdisjoint(trace.branches)
        if not behaves_alike(self.program, self._eager, leaves, branches_off):
            return None
        if not branches_off:
            return []
        # The other branch may branch again, as in `batch == 1 and length > 100`. A trace tells.
        arguments = build_arguments(trace.convention.arguments, leaves)[0]
        example = Example(arguments, set(trace.convention.input_names))
        try:
            other = trace_module(self._eager, example, next(example.blanks(enlarges=False)))
        except ModelError:
            return None
        return [text for text in _limits(other, trace) if text not in trace.program["guards"]]

    def guards_for_saving(self, example: Sequence[Any]) -> list[str]:
        """Returns the guards that a saved model needs for sizes of 0 and 1.

        It has no module to compare with, so each 0/1 guard is tried out beforehand.
        """
        if not self._eager:
            return []
        guards = [
            guard
            for guard in self._trace.zero_one_guards
            if guard not in self._trace.program["guards"]
            and not any(map(self._passes, self._breaking(guard, example)))
        ]
        for broken in [*self._harmful, *self._harmless]:
            if broken and all(known := self._harmless.get(broken, [])):
                ways = [*broken, *(" and ".join(map("({})".format, limits)) for limits in known)]
                guards.append(" or ".join(map("({})".format, ways)))
        return list(dict.fromkeys(guards))

    def _passes(self, leaves: Sequence[Any]) -> bool:
        try:
            return self.accept(leaves)
        except (MismatchError, InputError):
            return False

    def _breaking(self, guard: str, example: Sequence[Any]) -> Iterator[list[Any]]:
        """The example, cut down to the largest sizes that break `guard`."""
        traced = {name: size or 0 for name, size in self._trace.example_sizes.items()}
        names = names_in(guard, traced)
        for limit in range(max((traced[name] for name in names), default=0), -1, -1):
            sizes = {**traced, **{name: min(traced[name], limit) for name in names}}
            if failing([guard], sizes):
                pairs = zip(self._trace.program["inputs"], example, strict=False)
                leaves = [
                    sizes[entry["holds"]]
                    if "holds" in entry
                    else _resized(x, entry["shape"], sizes)
                    for entry, x in pairs
                ]
                yield leaves
                # Integers may be positions that are gone now.
                yield [x * 0 if getattr(x, "dtype", None) == torch.int64 else x for x in leaves]
                return


def _limits(other: Trace, trace: Trace) -> list[str]:
    """Returns the conditions of `other` in the names of `trace`, less its sizes of 0 and 1."""
    ours = {entry["name"]: entry for entry in trace.program["inputs"]}
    names: dict[str, int | str] = {}
    limits = []
    for entry in other.program["inputs"]:
        own = ours.get(entry["name"], entry)
        pairs = list(zip(entry["shape"], own["shape"], strict=True))
        for theirs, size in [*pairs, *([(entry["holds"], own["holds"])] if "holds" in own else [])]:
            wanted = names.setdefault(theirs, size) if isinstance(theirs, str) else theirs
            if wanted not in (size, 0, 1):
                limits.append(f"{size} == {wanted}")
    # A branch that only asks whether a size is 0 or 1 has its own 0/1 guard in `trace`.
    asked = [text for text in other.branches if renamed(text, names) not in trace.zero_one_guards]
    return [*limits, *(renamed(text, names) for text in (*other.program["guards"], *asked))]


def _are_contiguous(leaves: Sequence[Any]) -> bool:
    return all(type(x) is int or x.is_contiguous() for x in leaves)


def _signature(leaves: Sequence[Any], with_strides: bool = False) -> tuple[Any, ...]:
    return tuple(
        [x if type(x) is int else (x.dtype, x.shape, with_strides and x.stride()) for x in leaves]
    )


def _resized(x: torch.Tensor, shape: Sequence[int | str], sizes: Mapping[str, int]) -> torch.Tensor:
    wanted = [sizes[size] if isinstance(size, str) else size for size in shape]
    if not x.numel():
        return x.new_zeros(wanted)
    for axis, size in enumerate(wanted):
        x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x
