"""The arguments that a model is traced with, so that one trace serves as many calls as it can."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache

from anyshape.pytorch.capture.structure import Arguments, blank, enlargements
from anyshape.pytorch.pretrained.caches import Group
from anyshape.pytorch.pretrained.traced_cache import stand_in

_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
_BESIDE_TOKENS = ("position_ids", "token_type_ids", "decoder_position_ids")
_BATCH, _STEP, _PAST = 3, 5, 14


def cache_in(arguments: Arguments) -> Any:
    """Its name differs between releases of transformers."""
    return next((x for x in arguments.values() if isinstance(x, Cache)), None)


def without_cache(arguments: Arguments) -> Arguments:
    return {name: None if isinstance(x, Cache) else x for name, x in arguments.items()}


def tokens_of(arguments: Arguments) -> str | None:
    """The name of the argument that has a step's new positions."""
    return next((name for name in _TOKENS if getattr(arguments.get(name), "ndim", 0) > 1), None)


def examples_for(arguments: Arguments, groups: Sequence[Group]) -> Iterator[Arguments]:
    """Yields the most general first: a trace fixes a size of 1, and a past of 0."""
    name, cache = tokens_of(arguments), cache_in(arguments)
    if cache is None or name is None:
        own = _resized(arguments, {})  # in which no tensor stands twice
        yield from (*enlargements(own), own)
        return
    (batch, step), past = arguments[name].shape[:2], cache.get_seq_length()
    mask = "decoder_attention_mask" if name.startswith("decoder") else "attention_mask"
    many, longer = batch if batch > 1 else _BATCH, step if step > 1 else _STEP
    tried = (many, longer, _PAST), (many, step, _PAST), (many, step, None), (batch, step, None)
    for rows, count, length in tried:
        axes: dict[str | None, dict[int, int]] = {None: {batch: rows}}
        axes |= {each: {step: count} for each in (name, *_BESIDE_TOKENS)}
        axes[mask] = {past + step: (length or past) + count}
        own = {
            key: stand_in(x, groups, rows, count, length)
            for key, x in arguments.items()
            if x is cache
        }
        yield _resized(without_cache(arguments), axes) | own


def with_one_batch(forward: Callable[..., Any], example: Arguments) -> Callable[..., Any]:
    """Tells a trace at once that a step's encoder states have the batch of its tokens."""
    states, tokens = example.get("encoder_outputs"), tokens_of(example)
    if states is None or not tokens or len(states[0]) != len(example[tokens]):
        return forward

    def call(**arguments: Any) -> Any:
        assert arguments["encoder_outputs"][0].shape[0] == arguments[tokens].shape[0]
        return forward(**arguments)

    return call


def _resized(arguments: Arguments, axes: dict[str | None, dict[int, int]]) -> Arguments:
    """`axes` maps old sizes to new ones: of all first axes, and of some arguments' second."""

    def resized(name: str, x: Any) -> Any:
        if not torch.is_tensor(x):
            return x
        changes = [axes.get(None, {}), axes.get(name, {}), *[{}] * x.ndim]
        return blank(x, [own.get(n, n) for n, own in zip(x.shape, changes, strict=False)])

    return {
        name: torch.utils._pytree.tree_map(lambda x, name=name: resized(name, x), value)
        for name, value in arguments.items()
    }
