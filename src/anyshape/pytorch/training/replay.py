"""Repeats a forward pass in PyTorch, for the gradients that no backward graph gives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock

from anyshape.pytorch.training.checkpoints import runnable
from anyshape.pytorch.training.operators import training_operators

_DEVICES = ("cpu", "cuda")


class Replay:
    """All that it takes to repeat one call. It must be made before that call."""

    def __init__(
        self, module: fx.GraphModule, arguments: Sequence[Any], written: Sequence[int], draws: bool
    ) -> None:
        self._module, self._arguments, self._written = module, list(arguments), written
        for place in written:
            self._arguments[place] = arguments[place].clone()
        self._versions = self._current_versions()
        self._generator = torch.get_rng_state() if draws else None
        self._autocasts = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in _DEVICES
        ]

    def _current_versions(self) -> list[int]:
        tensors = (x for x in self._arguments if isinstance(x, torch.Tensor))
        return [x._version for x in tensors if not x.is_inference()]

    def release(self) -> None:
        self._arguments.clear()

    def gradients(
        self, given: Sequence[Any], targets: Callable[[Sequence[Any]], Sequence[Any]] = list
    ) -> list[Any]:
        """Returns one for each argument that is a tensor, and keeps their graph in grad mode.

        `given` are those of the written arguments, and then of the `targets` of the results.
        """
        if not self._arguments:
            raise RuntimeError(
                "an earlier backward pass has freed the graph: pass retain_graph=True"
            )
        if self._versions != self._current_versions():
            raise RuntimeError(
                "an input of a compiled graph has been modified by an inplace operation, and this "
                "backward pass needs it as it was"
            )
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad(), self._same_draws():
            # Fresh views, or a gradient would also flow from one argument to another behind it.
            inputs = [x.view_as(x) if _needs_gradient(x) else x for x in self._arguments]
            arguments = [x.clone() if p in self._written else x for p, x in enumerate(inputs)]
            with self._same_autocasts():
                results = targets(runnable(self._module, recomputes=False)(*arguments))
            outputs = zip([*(arguments[p] for p in self._written), *results], given, strict=True)
            pairs = [(y, g) for y, g in outputs if g is not None and _needs_gradient(y)]
            found = iter(
                torch.autograd.grad(
                    [y for y, _ in pairs],
                    list(filter(_needs_gradient, inputs)),
                    # A trace may have other views than eager mode between a base and its results.
                    [g.reshape(y.shape) if y.is_contiguous() else g for y, g in pairs],
                    create_graph=keeps_graph,
                    allow_unused=True,
                )
            )
        return [next(found) if x.requires_grad else None for x in inputs if torch.is_tensor(x)]

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        if self._generator is None:
            yield
            return
        with (
            compile_lock,  # a trace has kernels of its own in the Python dispatcher
            torch.random.fork_rng(devices=()),
            enable_python_dispatcher(),
            training_operators(is_traced=False),
        ):
            torch.set_rng_state(self._generator)
            yield

    @contextlib.contextmanager
    def _same_autocasts(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            for device, dtype, is_enabled in self._autocasts:
                modes.enter_context(torch.autocast(device, dtype, is_enabled))
            yield


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad
