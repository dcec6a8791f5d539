"""Gives a compiled forward pass the gradients of PyTorch, by repeating it there on demand."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from anyshape.errors import UnsupportedError


def needs_gradients(module: fx.GraphModule) -> list[bool]:
    """For each result of a graph from Dynamo."""
    results: Any = module.graph.output_node().args[0]
    values = (x.meta.get("example_value") if isinstance(x, fx.Node) else None for x in results)
    return [getattr(x, "requires_grad", False) for x in values]


def without_grad_modes(module: fx.GraphModule) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if not switches:
        return module
    if switches[-1].args != (True,):
        raise UnsupportedError("the graph leaves gradients off")
    for node in switches:
        graph.erase_node(node)
    return fx.GraphModule(module, graph)


class Differentiable:
    """Runs the compiled forward pass, and builds autograd's graph only in `backward`.

    Most callers who leave gradients on never ask for one.
    """

    def __init__(self, module: fx.GraphModule, forward: Callable[..., Sequence[Any]]) -> None:
        self.module, self.forward = module, forward
        self.needs_gradient = needs_gradients(module)
        # A later pass would not repeat an autocast.
        self.is_training = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))

    def __call__(self, *arguments: Any) -> Any:
        if self.is_training:
            return self.module(*arguments)
        return _Recomputed.apply(self, *arguments)  # type: ignore[no-untyped-call]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Differentiable, *arguments: Any) -> tuple[Any, ...]:
        ctx.graph = graph
        ctx.others = [None if torch.is_tensor(x) else x for x in arguments]
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in arguments))
        results = [y.detach() if torch.is_tensor(y) else y for y in graph.forward(*arguments)]
        pairs = zip(results, graph.needs_gradient, strict=True)
        ctx.mark_non_differentiable(*(y for y, needs in pairs if torch.is_tensor(y) and not needs))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        ctx.graph.is_training = True
        wanted, keeps_graph = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh views, or a gradient would also flow from one argument to another behind it.
            arguments = [
                other if x is None else x.view_as(x) if needs else x
                for x, other, needs in zip(ctx.saved_tensors, ctx.others, wanted, strict=True)
            ]
            results = zip(ctx.graph.module(*arguments), gradients, strict=True)
            pairs = [pair for pair in results if getattr(pair[0], "requires_grad", False)]
        found = iter(
            torch.autograd.grad(
                [y for y, _ in pairs],
                [x for x, needs in zip(arguments, wanted, strict=True) if needs],
                [gradient for _, gradient in pairs],
                create_graph=keeps_graph,
                allow_unused=True,
            )
        )
        return None, *(next(found) if needs else None for needs in wanted)
