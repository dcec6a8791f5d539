"""The graph passes in their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from anyshape.graph import Graph, verify_graph
from anyshape.passes.block_matmul import select_block_matmuls
from anyshape.passes.half_matmul import narrow_matmuls
from anyshape.passes.int8_matmul import use_int8_matmuls
from anyshape.passes.logsumexp import stabilize_logsumexp
from anyshape.passes.masked_keys import skip_masked_keys
from anyshape.passes.merge_matmuls import merge_matmuls
from anyshape.passes.output_copies import copy_aliased_outputs
from anyshape.passes.reciprocals import use_reciprocals
from anyshape.passes.simplify import simplify
from anyshape.passes.sink_views import sink_views
from anyshape.passes.slice_pushdown import push_down_slices
from anyshape.passes.split_reductions import split_long_reductions
from anyshape.passes.weight_packing import pack_weights
from anyshape.passes.widen_scatters import widen_scatters
from anyshape.passes.winograd import use_winograd
from anyshape.target import TargetMachine

Pass = Callable[[Graph], Graph]


def _passes(target: TargetMachine) -> dict[str, Pass]:
    if target.device:
        early: dict[str, Pass] = {"narrow products": narrow_matmuls}
        late: dict[str, Pass] = {
            "split long reductions": split_long_reductions,
            "widen scatters": widen_scatters,
            "block products": select_block_matmuls,
        }
    else:
        early = {"multiply bytes": lambda graph: use_int8_matmuls(graph, target)}
        late = {
            "skip hidden keys": skip_masked_keys,
            "winograd": use_winograd,
            "pack products": lambda graph: pack_weights(graph, target),
        }
    return {
        "simplify": simplify,
        "keep small terms": stabilize_logsumexp,
        **early,
        "use reciprocals": use_reciprocals,
        "narrow": push_down_slices,
        "sink views": sink_views,
        "merge products": merge_matmuls,
        **late,
        "own outputs": copy_aliased_outputs,
    }


def stages(graph: Graph, target: TargetMachine) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass, verified. The last is ready for fusion."""
    for name, run in _passes(target).items():
        before, graph = graph, run(graph)
        if graph is not before:
            verify_graph(graph)
        yield name, graph


def optimise(graph: Graph, target: TargetMachine) -> Graph:
    return dict(stages(graph, target)).popitem()[1]
