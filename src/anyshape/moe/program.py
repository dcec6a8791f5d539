"""A whole layer as one graph. On a CPU its weights are constants, and so are packed once."""

from __future__ import annotations

import functools

from anyshape import kit
from anyshape.backends.cpu.backend import CpuBackend
from anyshape.backends.triton.cuda_backend import CudaBackend
from anyshape.compiler import compile_module, without_collections
from anyshape.dims import Facts, Size, symbol
from anyshape.graph import Array, DType, Module, TensorType, Value
from anyshape.graph.dtypes import FLOAT32
from anyshape.ops import grouped_matmul, moe_gating_top_k, moe_init_routing, moe_unpermute
from anyshape.ops.grouped_gemm.row_blocks import cut_into_blocks, map_blocks, member
from anyshape.ops.routing.modes import COPY, SIZES
from anyshape.primitives import GraphBuilder
from anyshape.runtime.cuda.driver import Gpu
from anyshape.runtime.cuda.executable import CudaExecutable
from anyshape.runtime.executable import Executable

_MOST_GPU_PROGRAMS = 16


def compile_for_cpu(
    router: Array, gate_up: Array, down: Array, top_k: int, start: int, threads: int
) -> Executable:
    """Compiles what the experts from `start` on add to float32 `[tokens, hidden]`.

    The weights are laid out as in transformers: outputs first, and the gate before the rest.
    """
    with without_collections():
        b = GraphBuilder(Facts(optimistic=False))
        b.facts.origin = "MoELayer"
        declared = TensorType(FLOAT32, (symbol("tokens"), router.shape[1]))
        result = _layer(b, b.input(declared, "x"), router, gate_up, down, top_k, start)
        module = Module(b.finish([result]), ("x",), (declared,), ("y",))
        backend = CpuBackend()
        return backend.load(compile_module(module, backend), threads)


@functools.lru_cache(_MOST_GPU_PROGRAMS)
def compile_for_gpu(
    gpu: Gpu, dtypes: tuple[DType, ...], shapes: tuple[tuple[int, ...], ...], top_k: int, start: int
) -> CudaExecutable:
    """The program takes the tokens and then the three weights, and never makes the host wait."""
    backend, names = CudaBackend("cuda", gpu), ("x", "router", "gate_up", "down")
    experts, hidden, width = shapes[-1]
    types = tuple(map(TensorType, dtypes, ((symbol("tokens"), hidden), *shapes)))
    with without_collections():
        b = GraphBuilder(Facts(optimistic=False))
        b.facts.origin = "MoELayer"
        x, *weights = map(b.input, types, names)
        router, gate_up, down = (b.moveaxis(weight, -1, -2) for weight in weights)
        logits = b.matmul(b.cast(x, router.dtype), router)
        tokens, span = b.cast(x, gate_up.dtype), (start, start + experts)
        shares, rows, row_of, counts = _routed(b, tokens, logits, top_k, span)
        (both,) = kit.apply(b, grouped_matmul, rows, gate_up, counts, group_list_type=SIZES)
        gate, up = (b.cast(b.slice(both, 1, first, width), FLOAT32) for first in (0, width))
        rows = b.cast(_gated(b, gate, up), down.dtype)
        (rows,) = kit.apply(b, grouped_matmul, rows, down, counts, group_list_type=SIZES)
        result = b.cast(kit.apply(b, moe_unpermute, rows, row_of, shares)[0], x.dtype)
        module = Module(b.finish([result]), names, types, ("y",))
        return backend.load(compile_module(module, backend), 1)


def _gated(b: GraphBuilder, gate: Value, up: Value) -> Value:
    return b.mul(b.div(gate, b.add(1, b.apply("exp", b.apply("neg", gate)))), up)


def _routed(
    b: GraphBuilder, x: Value, logits: Value, top_k: int, span: tuple[int, int]
) -> tuple[Value, ...]:
    """Returns the gating weights, the rows by expert, each assignment's row, and the counts."""
    weights, chosen = kit.apply(b, moe_gating_top_k, b.cast(logits, FLOAT32), k=top_k, renorm=1)
    rows, row_of, counts, _ = kit.apply(
        b,
        moe_init_routing,
        x,
        chosen,
        expert_num=logits.shape[1],
        active_expert_range=span,
        expert_tokens_num_flag=True,
        expert_tokens_num_type=SIZES,
        quant_mode=COPY,
    )
    return weights, rows, row_of, counts


def _layer(
    b: GraphBuilder, x: Value, router: Array, gate_up: Array, down: Array, top_k: int, start: int
) -> Value:
    def matrices(weights: Array) -> Value:
        return b.moveaxis(b.cast(b.constant(weights), FLOAT32), -1, -2)

    experts, _, width = down.shape
    gates, ups = (b.slice(matrices(gate_up), 2, first, width) for first in (0, width))
    downs = matrices(down)

    def expert(b: GraphBuilder, rows: Value, number: Size) -> Value:
        gate, up = (b.matmul(rows, member(b, weights, number)) for weights in (gates, ups))
        return b.matmul(_gated(b, gate, up), member(b, downs, number))

    # Rounded as a block of this dtype rounds them, so that the same experts are chosen.
    logits = b.cast(b.matmul(x, matrices(router)), router.dtype)
    weights, rows, row_of, counts = _routed(b, x, logits, top_k, (start, start + experts))
    cut = cut_into_blocks(b, counts, SIZES, rows.shape[0], experts)
    stack = map_blocks(b, cut, rows, expert)
    places = b.where(b.apply("lt", row_of, 0), -1, b.gather(cut.places, row_of))
    return kit.apply(b, moe_unpermute, stack, places, weights)[0]
