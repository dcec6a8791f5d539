"""Makes a graph from Dynamo fit to run in PyTorch, where its checkpoints would be wrong.

They only tag a region for the partitioner. Run as they are, they recompute it with new dropout.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from anyshape.pytorch.training.copies import edited

_OPTIONS = ("use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop")


def runnable(module: fx.GraphModule, recomputes: bool = True) -> fx.GraphModule:
    """Unless it `recomputes`, the regions save their activations like all else."""

    def edit(graph: fx.Graph) -> None:
        for node in graph.nodes:
            if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                node.target = _checkpointed if recomputes else _called
                node.kwargs = {name: x for name, x in node.kwargs.items() if name not in _OPTIONS}

    has_regions = any(isinstance(x, fx.GraphModule) for x in module.children())
    return edited(module, edit) if has_regions else module


def _checkpointed(region: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(region, *args, use_reentrant=False, **kwargs)


def _called(region: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return region(*args, **kwargs)
