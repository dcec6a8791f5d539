"""Keeps an RNN one node. torch finds the shapes of its results by unrolling it to one length."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from anyshape.errors import UnsupportedError
from anyshape.pytorch.capture.corrections import composite_kernels
from anyshape.pytorch.capture.graphs import STAND_INS

_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def rnns_kept_whole() -> contextlib.AbstractContextManager[None]:
    _define_stand_ins()
    stand_ins = getattr(torch.ops, STAND_INS)
    return composite_kernels(
        {getattr(torch.ops.aten, name).input: getattr(stand_ins, name).input for name in _NAMES}
    )


@functools.cache
def _define_stand_ins() -> Any:
    library: Any = torch.library.Library(STAND_INS, "FRAGMENT")  # type: ignore[no-untyped-call]
    for name in _NAMES:
        operator = getattr(torch.ops.aten, name).input
        library.define(str(operator._schema).removeprefix("aten::"))
        library.impl(f"{name}.input", _results, "Meta")
        library.impl(f"{name}.input", operator, "CompositeExplicitAutograd")
        stand_in = getattr(getattr(torch.ops, STAND_INS), name).input
        torch.library.register_autograd(stand_in, _refuse_gradients, lib=library)
    return library


def _refuse_gradients(*_: Any) -> None:
    """Left to itself, torch would give the weights none."""
    raise UnsupportedError("the backward pass of a recurrent layer is not supported")


def _results(x: torch.Tensor, initial: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    *_, is_bidirectional, is_batch_first = options
    states = list(initial) if isinstance(initial, list | tuple) else [initial]
    width = states[0].shape[-1] * (2 if is_bidirectional else 1)
    order = (1, 0, 2) if is_batch_first else (0, 1, 2)  # time is outermost in memory
    output = torch.empty_permuted((*x.shape[:2], width), order, dtype=x.dtype, device=x.device)
    return output, *(state.new_empty(state.shape) for state in states)
