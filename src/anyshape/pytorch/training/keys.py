"""The keys that dropout's masks follow from: how they are drawn, and how a graph takes them."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from anyshape.pytorch.capture.fallbacks import is_random
from anyshape.pytorch.capture.stand_ins import STAND_INS

aten = torch.ops.aten
_MULTIPLIER = 6364136223846793005  # of Knuth's 64-bit linear congruential generator
_region_keys = contextvars.ContextVar[Iterator[Tensor] | None]("region_keys", default=None)


@torch.library.custom_op(
    f"{STAND_INS}::random_keys", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def random_keys(count: int, device: torch.device) -> Tensor:
    """The CPU's generator gives the same keys one by one as all at once."""
    return torch.empty(count, dtype=torch.int64, device="cpu").random_().to(device)


_RANDOM_KEYS = getattr(torch.ops, STAND_INS).random_keys.default


@random_keys.register_fake
def _(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=torch.int64, device=device)


def next_key(device: torch.device) -> Tensor:
    keys = _region_keys.get()
    return random_keys(1, device) if keys is None else next(keys)


def derived(key: Tensor, number: Tensor | int) -> Tensor:
    """Keys need only differ, since the cipher that they go into does the mixing."""
    return key * _MULTIPLIER + number


@contextlib.contextmanager
def keys_from(key: Tensor) -> Iterator[None]:
    """Meanwhile, keys follow from `key` and are not drawn."""
    token = _region_keys.set(derived(key, number) for number in itertools.count())
    try:
        yield
    finally:
        _region_keys.reset(token)


def _operators(module: fx.GraphModule) -> Iterator[Any]:
    """Those of its regions too."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return (node.target for graph in graphs for node in graph.nodes if hasattr(node.target, "tags"))


def _in_regions(module: fx.GraphModule) -> Iterator[Any]:
    regions = (part for part in module.children() if isinstance(part, fx.GraphModule))
    return itertools.chain(*map(_operators, regions))


def has_dropout_in_a_region(module: fx.GraphModule) -> bool:
    return _RANDOM_KEYS in _in_regions(module)


def draws_in_a_region(module: fx.GraphModule) -> bool:
    return any(map(is_random, _in_regions(module)))


def join_keys(joint: fx.GraphModule) -> None:
    """Makes one draw of all keys, unless other draws come between them."""
    graph = joint.graph
    draws = graph.find_nodes(op="call_function", target=_RANDOM_KEYS)
    if not draws or sum(map(is_random, _operators(joint))) > len(draws):
        return
    like = draws[0].meta["val"]
    with graph.inserting_before(draws[0]), like.fake_mode:
        keys = graph.call_function(_RANDOM_KEYS, (len(draws), like.device))
        keys.meta.update(val=like.new_empty(len(draws)), are_all_keys=True)
    for number, draw in enumerate(draws):
        draw.target, draw.args = aten.slice.Tensor, (keys, 0, number, number + 1)


def take_keys_as_argument(forward: fx.GraphModule) -> tuple[Any, ...] | None:
    """Makes the joined keys the last argument. Returns what to call `random_keys` with."""
    graph = forward.graph
    for draw in graph.nodes:
        if draw.meta.get("are_all_keys"):
            with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                keys = graph.placeholder("keys")
            keys.meta, arguments = draw.meta, draw.args
            draw.replace_all_uses_with(keys)
            graph.erase_node(draw)
            forward.recompile()
            return tuple(arguments)
    return None
