"""Under DistributedDataParallel, Dynamo cuts a graph into a part for each bucket of gradients.

One bucket's all-reduce then overlaps the backward pass of the parts before it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._guards import TracingContext, active_fake_mode

from anyshape.pytorch.training.checkpoints import runnable


def compile_part(module: fx.GraphModule, compile: Callable[[], Any]) -> Callable[..., Any]:
    """Dynamo runs a part on fake tensors, to get the next one's inputs. PyTorch takes that call."""
    context = TracingContext.get()
    if not context.fakify_first_call:  # it is a whole graph
        return compile()  # type: ignore[no-any-return]
    context.fakify_first_call = False
    native, plain = compile(), runnable(module)
    return lambda *arguments: (plain if active_fake_mode() else native)(*arguments)
