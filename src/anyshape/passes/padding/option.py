"""The `skip_padding` option: zeros in the padded rows of the outputs, so that none is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anyshape.errors import ModelError
from anyshape.graph import Module
from anyshape.graph.dtypes import BOOL
from anyshape.passes.rewrite import replay
from anyshape.primitives import GraphBuilder


def not_an_input(mask: str, inputs: Sequence[str]) -> ModelError:
    return ModelError(f"skip_padding names {mask!r}, but the model reads {list(inputs)}")


def not_a_mask(mask: str, rank: int) -> ModelError:
    return ModelError(f"skip_padding needs a [batch, length] mask, but {mask!r} has rank {rank}")


def no_padded_output(mask: str) -> ModelError:
    return ModelError(
        f"skip_padding finds no output that starts with the two axes of {mask!r}. A model "
        "that returns no padded row skips them without the option"
    )


def least_rank(is_length_fixed: bool) -> int:
    """Of an output with the mask's rows. A fixed length may equal a pooled output's width."""
    return 3 if is_length_fixed else 2


def padded_outputs(module: Module, mask: str) -> list[int]:
    if mask not in module.input_names:
        raise not_an_input(mask, module.input_names)
    facts, shape = module.graph.facts, module.graph.inputs[module.input_names.index(mask)].shape
    if len(shape) != 2:
        raise not_a_mask(mask, len(shape))
    found = [
        place
        for place, y in enumerate(module.graph.outputs)
        if y.rank >= least_rank(isinstance(shape[1], int)) and all(map(facts.same, y.shape, shape))
    ]
    if not found:
        raise no_padded_output(mask)
    return found


def zero_padding(module: Module, mask: str, places: Sequence[int]) -> Module:
    graph, b = module.graph, GraphBuilder(module.graph.facts)
    inputs = [b.input(x.type, x.name, x.kind) for x in graph.inputs]
    outputs = replay(b, graph, inputs)
    graph.facts.origin = "skip_padding"
    is_kept = b.cast(inputs[module.input_names.index(mask)], BOOL)
    for place in places:
        y = outputs[place]
        outputs[place] = b.where(b.unsqueeze(is_kept, range(2, y.rank)), y, 0)
    return replace(module, graph=b.finish(outputs))
