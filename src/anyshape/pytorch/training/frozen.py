"""Gradients for a graph with frozen weights, which is meant for inference and saves nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from anyshape.errors import UnsupportedError
from anyshape.pytorch.training.copies import edited
from anyshape.pytorch.training.replay import Replay


def _needs_gradients(module: fx.GraphModule) -> list[bool]:
    """For each result of a graph from Dynamo."""
    results: Any = module.graph.output_node().args[0]
    values = (x.meta.get("example_value") if isinstance(x, fx.Node) else None for x in results)
    return [getattr(x, "requires_grad", False) for x in values]


def without_grad_modes(module: fx.GraphModule) -> fx.GraphModule:
    if not (switches := _switches(module.graph)):
        return module
    if switches[-1].args != (True,):
        raise UnsupportedError("the graph leaves gradients off")
    return edited(module, _erase_switches)


def _switches(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled))


def _erase_switches(graph: fx.Graph) -> None:
    for node in _switches(graph):
        graph.erase_node(node)


class Frozen:
    """Runs the inference graph until a backward pass shows that the weights are being trained.

    That pass repeats the call in PyTorch. Later calls are left there, or each would pack again.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        forward: Callable[..., Sequence[Any]],
        warn: Callable[[str], None],
    ) -> None:
        self.module, self.forward, self.warn = module, forward, warn
        self.needs_gradient, self.is_training = _needs_gradients(module), False

    def __call__(self, *arguments: Any) -> Any:
        if self.is_training:
            return self.module(*arguments)
        replay = Replay(self.module, arguments, written=(), draws=False)
        return _Repeated.apply(self, replay, *arguments)  # type: ignore[no-untyped-call]


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Frozen, replay: Replay, *arguments: Any) -> tuple[Any, ...]:
        ctx.graph, ctx.replay, ctx.are_tensors = (
            graph,
            replay,
            list(map(torch.is_tensor, arguments)),
        )
        ctx.set_materialize_grads(False)
        results = [y.detach() if torch.is_tensor(y) else y for y in graph.forward(*arguments)]
        pairs = zip(results, graph.needs_gradient, strict=True)
        ctx.mark_non_differentiable(*(y for y, needs in pairs if torch.is_tensor(y) and not needs))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        ctx.graph.is_training = True
        ctx.graph.warn(
            "anyshape leaves training to PyTorch, since the weights are frozen or rounded. "
            "To compile it, leave `frozen` and `precision` at their defaults"
        )
        found = iter(ctx.replay.gradients(gradients))
        return None, None, *(next(found) if is_tensor else None for is_tensor in ctx.are_tensors)
