"""A compiled trace, called on tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from anyshape.api.model import Model
from anyshape.errors import InputError
from anyshape.frontends.torch.capture.modules import ModuleCaller, plain_inference
from anyshape.frontends.torch.capture.structure import MismatchError, observe
from anyshape.frontends.torch.capture.tensors import as_array, as_tensor
from anyshape.frontends.torch.capture.traces import Trace, build_arguments, failing, names_in

# The relative L2 error up to which two results count as the same computation.
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1, torch.float64: 1e-7}
_USUAL_TOLERANCE = 1e-4
_MOST_SHAPES = 4096


def run_on_tensors(model: Model, names: Sequence[str], leaves: Sequence[Any]) -> list[Any]:
    """Neither dense inputs nor results are copied."""
    feed = {
        name: np.array(x, np.int64) if isinstance(x, int) else as_array(x) if x.is_cpu else x
        for name, x in zip(names, leaves, strict=True)
    }
    return [
        as_tensor(y) if isinstance(y, np.ndarray) else torch.as_tensor(y) for y in model._run(feed)
    ]


class TracedProgram:
    """Without the `eager` module, a size of 0 or 1 is taken to be like any other."""

    def __init__(self, trace: Trace, model: Model, eager: ModuleCaller | None) -> None:
        self.trace, self.model, self._eager = trace, model, eager
        self._names = [entry["name"] for entry in trace.program["inputs"]]
        self._state = list(trace.state.values())
        self._verdicts: dict[tuple[str, ...], bool] = {(): True}  # by the habits that a call breaks
        self._accepted: set[tuple[Any, ...]] = set()

    def has_accepted(self, leaves: Sequence[Any]) -> bool:
        return _signature(leaves) in self._accepted

    def accept(self, leaves: Sequence[Any]) -> bool:
        """False if the module takes another path for sizes of 0 or 1.

        Raises `MismatchError` if a guard fails, and `InputError` if the module does.
        """
        sizes = self.trace.sizes_of(leaves)
        broken = failing(self.trace.habits, sizes) if self._eager else ()
        if broken not in self._verdicts:
            self._verdicts[broken] = self._behaves_alike(leaves)
        if self._verdicts[broken]:
            if len(self._accepted) == _MOST_SHAPES:
                self._accepted.clear()
            self._accepted.add(_signature(leaves))
        return self._verdicts[broken]

    def run(self, leaves: list[Any], holders: list[Any], state: Sequence[Any] | None = None) -> Any:
        trace, inputs = self.trace, [*leaves, *(self._state if state is None else state)]
        for place in trace.written:
            self._refuse_overlap(inputs, place)
        results = run_on_tensors(self.model, self._names, inputs)
        for place, kind in trace.numbers.items():
            results[place] = kind(results[place].item())
        for place, update in zip(reversed(trace.written), reversed(results), strict=False):
            with torch.no_grad():
                inputs[place].copy_(update)
        return trace.convention.outcome.apply(results, holders)

    def _refuse_overlap(self, inputs: Sequence[Any], place: int) -> None:
        written = inputs[place]
        for other, x in enumerate(inputs):
            is_comparable = other != place and torch.is_tensor(x) and x.is_cpu and written.is_cpu
            if is_comparable and np.may_share_memory(as_array(x), as_array(written)):
                raise InputError(
                    f"input {self._names[place]!r} is written, "
                    f"so it cannot share memory with {self._names[other]!r}"
                )

    def _behaves_alike(self, leaves: Sequence[Any]) -> bool:
        verdict = self._agrees(leaves)
        # A warm-up call on zeros would hide nearly any difference.
        varied = list(map(_varied, leaves))
        if verdict and any(new is not old for new, old in zip(varied, leaves, strict=True)):
            with contextlib.suppress(InputError):
                return self._agrees(varied)
        return verdict

    def _agrees(self, leaves: Sequence[Any]) -> bool:
        """Both run on copies, so that nothing is written twice."""
        eager, trace = self._eager, self.trace
        assert eager is not None

        def outcome(is_compiled: bool) -> tuple[Any, list[Any]]:
            given = [x.clone() if torch.is_tensor(x) else x for x in leaves]
            state = {name: x.clone() for name, x in trace.state.items()}
            arguments, holders = build_arguments(trace.convention.arguments, given)
            call = (
                functools.partial(self.run, given, list(holders), list(state.values()))
                if is_compiled
                else functools.partial(eager, arguments, state)
            )
            tree, describer = observe(call, holders, lambda _, x: isinstance(x, float))
            return tree.result, [*describer.leaves, *given, *state.values()]

        with plain_inference(), _attention_as_traced():
            try:
                wanted_tree, wanted = outcome(False)
            except Exception as error:  # the user's code may raise anything
                raise InputError(f"the module itself fails on these inputs: {error}") from error
            try:
                tree, got = outcome(True)
            except InputError:
                return False
        return (tree, len(got)) == (wanted_tree, len(wanted)) and all(map(_is_close, got, wanted))

    def habits_that_matter(self, example: Sequence[Any]) -> list[str]:
        """A saved model has no module to compare with, so each habit is tried out beforehand."""
        if not self._eager:
            return []
        refuted = [broken for broken, alike in self._verdicts.items() if not alike]
        kept = [" or ".join(f"({text})" for text in broken) for broken in refuted]
        for habit in self.trace.habits:
            if not any(self._passes(leaves) for leaves in self._breaking(habit, example)):
                kept.append(habit)
        return kept

    def _passes(self, leaves: Sequence[Any]) -> bool:
        try:
            return self.accept(leaves)
        except (MismatchError, InputError):
            return False

    def _breaking(self, habit: str, example: Sequence[Any]) -> Iterator[list[Any]]:
        """The example, cut down to the largest sizes that break `habit`."""
        traced = {name: size or 0 for name, size in self.trace.example_sizes.items()}
        names = names_in(habit, traced)
        for limit in range(max((traced[name] for name in names), default=0), -1, -1):
            sizes = {**traced, **{name: min(traced[name], limit) for name in names}}
            if failing([habit], sizes):
                pairs = zip(self.trace.program["inputs"], example, strict=False)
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


@contextlib.contextmanager
def _attention_as_traced() -> Iterator[None]:
    """Eager `nn.TransformerEncoder` has a shortcut that gives zeros at padded positions."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _signature(leaves: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([x if isinstance(x, int) else (x.dtype, x.shape) for x in leaves])


def _resized(x: torch.Tensor, shape: Sequence[int | str], sizes: Mapping[str, int]) -> torch.Tensor:
    wanted = [sizes[size] if isinstance(size, str) else size for size in shape]
    if not x.numel():
        return x.new_zeros(wanted)
    for axis, size in enumerate(wanted):
        x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x


def _varied(x: Any) -> Any:
    """Random numbers in place of floats that are all the same."""
    if not (torch.is_tensor(x) and x.is_floating_point() and x.numel() and x.min() == x.max()):
        return x
    return torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)


def _is_close(got: Any, wanted: Any) -> bool:
    got, wanted = torch.as_tensor(got).cpu(), torch.as_tensor(wanted).cpu()
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return False
    if not got.is_floating_point():
        return torch.equal(got, wanted)
    tolerance = _TOLERANCES.get(got.dtype, _USUAL_TOLERANCE)
    got, wanted = got.double(), wanted.double()
    # Masked scores are huge or infinite, and must not drown the rest.
    usual = wanted.abs() < 1e30
    return torch.allclose(got[~usual], wanted[~usual], tolerance, equal_nan=True) and bool(
        (got - wanted)[usual].norm() <= tolerance * wanted[usual].norm()
    )
