"""Passes dropout's keys into branches and loops, as operands.

torch runs such a region again in the backward pass, so one that drew a key would get another mask.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from anyshape.errors import UnsupportedError
from anyshape.pytorch.training.copies import edited
from anyshape.pytorch.training.keys import derived, keys_from, next_key

higher_order = torch.ops.higher_order
Region = Callable[..., Any]

_INLINED = ("tag_activation_checkpoint", "autograd_function_apply")


def with_keys(module: fx.GraphModule) -> fx.GraphModule:
    """Takes a graph from Dynamo."""
    return edited(module, _pass_keys)


def _pass_keys(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if not isinstance(node.target, torch._ops.HigherOrderOperator):
            continue
        if (name := node.target.__name__) in _KEYED:
            node.target = _KEYED[name]
        elif name not in _INLINED:
            raise UnsupportedError(
                f"it has {name}, and dropout in a branch or a loop, whose gradients torch may get "
                "wrong: move the dropout outside"
            )


def _cond(test: Any, then: Region, otherwise: Region, operands: Sequence[Any]) -> Any:
    key = _key_beside(operands)
    return higher_order.cond(test, _keyed(then, 0), _keyed(otherwise, 0), (key, *operands))


def _map(body: Region, rows: Sequence[Any], others: Sequence[Any]) -> Any:
    return higher_order.map_impl(_keyed(body, 0), [_keys_of_turns(rows), *rows], others)


def _scan(body: Region, initial: Sequence[Any], rows: Sequence[Any], others: Sequence[Any]) -> Any:
    keys = _keys_of_turns(rows)
    return higher_order.scan(_keyed(body, len(initial)), initial, [keys, *rows], others)


_KEYED: dict[str, Region] = {"cond": _cond, "map_impl": _map, "scan": _scan}


def _keyed(region: Region, place: int) -> Region:
    """It takes one more argument at `place`, from which all its keys follow."""

    def run(*arguments: Any) -> Any:
        with keys_from(arguments[place]):
            return region(*arguments[:place], *arguments[place + 1 :])

    return run


def _key_beside(operands: Sequence[Any]) -> torch.Tensor:
    devices = (x.device for x in operands if torch.is_tensor(x) and not x.is_cpu)
    return next_key(next(devices, torch.device("cpu")))


def _keys_of_turns(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    key = _key_beside(rows)
    return derived(key, torch.arange(rows[0].shape[0], device=key.device)[:, None])
