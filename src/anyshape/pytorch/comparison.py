"""Compares a compiled trace with its eager module."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from anyshape.errors import InputError
from anyshape.pytorch.capture.calling import ModuleCaller
from anyshape.pytorch.capture.effects import attributes_restored
from anyshape.pytorch.capture.structure import build_arguments, observe
from anyshape.pytorch.capture.tracer import plain_inference
from anyshape.pytorch.program import TracedProgram

# The relative L2 error up to which two results count as the same computation.
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1, torch.float64: 1e-7}
_USUAL_TOLERANCE = 1e-4


def behaves_alike(
    program: TracedProgram, eager: ModuleCaller, leaves: Sequence[Any], is_suspect: bool
) -> bool:
    """Whether the program agrees with the module. Raises `InputError` if the module fails.

    Two paths may agree on these values by chance, and do on the zeros of a warm-up. So random
    numbers are tried too: for uniform inputs, and for all if the call `is_suspect`.
    """
    if not _agrees(program, eager, leaves, is_suspect):
        return False
    generator = torch.Generator().manual_seed(0)
    varied = [
        torch.randn(x.shape, generator=generator).to(x)
        if _has_floats(x) and (is_suspect or x.min() == x.max())
        else x
        for x in leaves
    ]
    if any(new is not old for new, old in zip(varied, leaves, strict=True)):
        with contextlib.suppress(InputError):
            return _agrees(program, eager, varied, is_suspect)
    return True


def _has_floats(x: Any) -> bool:
    return torch.is_tensor(x) and x.is_floating_point() and x.numel() > 0


def _copy(x: Any) -> Any:
    """Copies a tensor, and keeps any gaps between its elements."""
    if not torch.is_tensor(x):
        return x
    return x.clone() if 0 in x.stride() else x.new_empty_strided(x.shape, x.stride()).copy_(x)


def _agrees(
    program: TracedProgram, eager: ModuleCaller, leaves: Sequence[Any], is_suspect: bool
) -> bool:
    """Runs the program and the module on copies, so that nothing is written twice."""
    trace = program.trace

    def outcome(is_compiled: bool) -> tuple[Any, list[Any]]:
        given = list(map(_copy, leaves))
        state = {name: x.clone() for name, x in trace.state.items()}
        arguments, holders = build_arguments(trace.convention.arguments, given)
        call = (
            functools.partial(program.run, given, list(holders), list(state.values()))
            if is_compiled
            else functools.partial(eager, arguments, state)
        )
        tree, describer = observe(call, holders, lambda _, x: isinstance(x, float))
        return tree, [*describer.leaves, *given, *state.values()]

    with plain_inference(), _attention_as_traced():
        try:
            tree, got = outcome(True)
        except InputError as error:
            tree = None
            # On a GPU the module would meet a bad index with an assertion that ends all use of it.
            if any(torch.is_tensor(x) and x.is_cuda for x in leaves):
                if "is out of range" in str(error) and not is_suspect:
                    raise
                return False
        try:
            with attributes_restored(eager.module):
                wanted_tree, wanted = outcome(False)
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"the module itself fails on these inputs: {error}") from error
    is_alike = tree is not None and (tree.result, len(got)) == (wanted_tree.result, len(wanted))
    return is_alike and all(map(_is_close, got, wanted))


@contextlib.contextmanager
def _attention_as_traced() -> Iterator[None]:
    """Eager `nn.TransformerEncoder` has a shortcut that gives zeros at padded positions."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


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
