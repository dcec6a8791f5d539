"""Compiles `moe_block` or a half of it for a layer's sizes: live, frozen or on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyshape import kit
from anyshape.backends.base import Backend
from anyshape.backends.cpu.backend import CpuBackend
from anyshape.backends.triton.cuda_backend import CudaBackend
from anyshape.compiler import Options, compile_module, without_collections
from anyshape.dims import Facts, symbol
from anyshape.graph import Array, DType, Module, TensorType
from anyshape.graph.dtypes import FLOAT32, INT32, INT64
from anyshape.ops.experts.definition import ChooseExperts, MoeBlock, RunExperts
from anyshape.primitives import GraphBuilder
from anyshape.primitives.sources import Parameter
from anyshape.runtime.cuda.driver import Gpu

_MOST_PROGRAMS = 16  # layers of equal sizes share one, unless they are frozen

Part = Any  # the class of the block or of a half, each of which takes some of the layer's weights
WEIGHTS_OF = {MoeBlock: slice(None), ChooseExperts: slice(1), RunExperts: slice(1, None)}


class Routing(NamedTuple):
    """The attributes of `moe_block`."""

    expert_num: int
    k: int
    renorm: bool
    active_expert_range: tuple[int, ...]


@functools.lru_cache(_MOST_PROGRAMS)
def compile_live(
    part: Part, weights: tuple[TensorType, ...], routing: Routing, threads: int
) -> Any:
    """The program takes the part's inputs, with float32 tokens, and the weights' addresses."""
    return _compile(CpuBackend(), part, FLOAT32, weights, routing, threads)


def compile_frozen(
    part: Part, weights: Sequence[Array], routing: Routing, threads: int, precision: str
) -> Any:
    """The program takes the part's inputs, and has its own packed copy of the weights."""
    precision = "full" if part is ChooseExperts else precision
    return _compile(CpuBackend(), part, FLOAT32, weights, routing, threads, precision)


@functools.lru_cache(_MOST_PROGRAMS)
def compile_for_gpu(
    gpu: Gpu, dtype: DType, weights: tuple[TensorType, ...], routing: Routing
) -> Any:
    """The program takes tokens of `dtype`, and the table of the weights' addresses."""
    return _compile(CudaBackend("cuda", gpu), MoeBlock, dtype, weights, routing, 1)


def _compile(
    backend: Backend,
    part: Part,
    dtype: DType,
    weights: Sequence[Array | TensorType],
    routing: Routing,
    threads: int,
    precision: str = "full",
) -> Any:
    parameters = tuple(weight for weight in weights if isinstance(weight, TensorType))
    tokens = symbol("tokens")
    types = {"x": TensorType(dtype, (tokens, weights[0].shape[-1]))}
    if part is RunExperts:
        types["shares"] = TensorType(FLOAT32, (tokens, routing.k))
        types["chosen"] = TensorType(INT32, (tokens, routing.k))
    count = len(types)
    if parameters:
        types["table"] = TensorType(INT64, (len(parameters),))
    with without_collections():
        b = GraphBuilder(Facts(optimistic=False))
        b.facts.origin = "MoELayer"
        inputs = [b.input(declared, name) for name, declared in types.items()][:count]
        values = [
            b.emit(Parameter(n, w)) if isinstance(w, TensorType) else b.constant(w)
            for n, w in enumerate(weights)
        ]
        graph = b.finish(kit.apply(b, part, *inputs, *values, **routing._asdict()))
        module = Module(graph, tuple(types), tuple(types.values()), part.outputs, parameters)
        image = compile_module(module, backend, Options(precision=precision))
        return backend.load(image, threads)
