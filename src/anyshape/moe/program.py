"""A whole layer as one graph, whose weights are constants and so are packed once."""

from __future__ import annotations

from anyshape import kit
from anyshape.compiler import host_program, load_program, without_collections
from anyshape.dims import Facts, Size, symbol
from anyshape.graph import Array, Module, TensorType, Value
from anyshape.graph.dtypes import FLOAT32
from anyshape.ops import moe_gating_top_k, moe_init_routing, moe_unpermute
from anyshape.ops.row_blocks import SIZES, cut_into_blocks, map_blocks, member
from anyshape.primitives import GraphBuilder
from anyshape.runtime.executable import Executable
from anyshape.target import host_target


def compile_layer(
    router: Array, gate_up: Array, down: Array, top_k: int, start: int, threads: int
) -> Executable:
    """From float32 `[tokens, hidden]` to what the experts from `start` on add to each token.

    The weights are laid out as in transformers: outputs first, and the gate before the rest.
    """
    with without_collections():
        b = GraphBuilder(Facts(optimistic=False))
        b.facts.origin = "MoELayer"
        declared = TensorType(FLOAT32, (symbol("tokens"), router.shape[1]))
        result = _layer(b, b.input(declared, "x"), router, gate_up, down, top_k, start)
        module = Module(b.finish([result]), ("x",), (declared,), ("y",))
        return load_program(host_program(module, host_target()), host_target(), threads)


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
        silu = b.div(gate, b.add(1, b.apply("exp", b.apply("neg", gate))))
        return b.matmul(b.mul(silu, up), member(b, downs, number))

    # Rounded as a block of this dtype rounds them, so that the same experts are chosen.
    logits = b.cast(b.cast(b.matmul(x, matrices(router)), router.dtype), FLOAT32)
    weights, chosen = kit.apply(b, moe_gating_top_k, logits, k=top_k, renorm=1)
    rows, row_of, counts, _ = kit.apply(
        b,
        moe_init_routing,
        x,
        chosen,
        expert_num=len(router),
        active_expert_range=(start, start + experts),
        expert_tokens_num_flag=True,
        expert_tokens_num_type=SIZES,
        quant_mode=-1,
    )
    cut = cut_into_blocks(b, counts, SIZES, rows.shape[0], experts)
    stack = map_blocks(b, cut, rows, expert)
    places = b.where(b.apply("lt", row_of, 0), -1, b.gather(cut.places, row_of))
    return kit.apply(b, moe_unpermute, stack, places, weights)[0]
