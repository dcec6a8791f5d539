"""Keeps an RNN one node. torch finds the shapes of its results by unrolling it to one length."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from anyshape.errors import UnsupportedError
from anyshape.pytorch.capture.corrections import composite_kernels
from anyshape.pytorch.capture.stand_ins import stand_in_for

_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def rnns_kept_whole() -> contextlib.AbstractContextManager[None]:
    operators = (getattr(torch.ops.aten, name).input for name in _NAMES)
    return composite_kernels(
        {op: stand_in_for(op, _results, _refuse_gradients) for op in operators}
    )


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
