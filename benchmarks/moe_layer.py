#!/usr/bin/env python3
"""Time `anyshape.moe.MoELayer` against transformers' Mixtral block, on the same random weights.

transformers runs with each of its two implementations of the experts for CPUs, and the speed-up
is over the faster. Inputs change from call to call, so no expert stays in the cache unfairly.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from anyshape.moe import MoELayer

IMPLEMENTATIONS = ("eager", "grouped_mm")
ROUNDS, INPUTS = 3, 8
Engine = Callable[[torch.Tensor], torch.Tensor]


def timings(engine: Engine, inputs: Sequence[torch.Tensor], seconds: float) -> list[float]:
    time.sleep(0.05)  # for the last engine's threads to stop spinning
    spent: list[float] = []
    while sum(spent) < seconds:
        began = time.perf_counter()
        engine(inputs[len(spent) % len(inputs)])
        spent.append(time.perf_counter() - began)
    return spent


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--intermediate", type=int, default=3584)
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--top-k", type=int, default=2)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--frozen", action="store_true", help="pack a copy of the weights")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 2048])
    parser.add_argument("--seconds", type=float, default=0.6, help="for each figure, at least")
    args = parser.parse_args()

    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    config = MixtralConfig(
        hidden_size=args.hidden,
        intermediate_size=args.intermediate,
        num_local_experts=args.experts,
        num_experts_per_tok=args.top_k,
    )
    block = MixtralSparseMoeBlock(config).eval().to(dtype)
    for parameter in block.parameters():
        parameter.uniform_(-0.03, 0.03)

    def theirs(implementation: str, x: torch.Tensor) -> torch.Tensor:
        config._experts_implementation = implementation
        return block(x)

    layer = MoELayer.from_block(block, threads=torch.get_num_threads(), frozen=args.frozen)
    began = time.perf_counter()
    layer(torch.zeros(1, args.hidden, dtype=dtype))
    print(f"{layer.extra_repr()}, {args.dtype}, {layer.threads} threads")
    print(f"compiled in {time.perf_counter() - began:.2f} s; median times in ms")
    engines = {name: functools.partial(theirs, name) for name in IMPLEMENTATIONS}
    engines["anyshape"] = layer
    print("".join(f"{title:>12}" for title in ("tokens", *engines, "speed-up", "difference")))
    for tokens in args.tokens:
        inputs = torch.randn(INPUTS, 1, tokens, args.hidden, dtype=dtype).unbind()
        expected, *_, got = (engine(inputs[0]).float() for engine in engines.values())
        spent: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(ROUNDS):
            for name, engine in engines.items():
                spent[name] += timings(engine, inputs, args.seconds / ROUNDS)
        *others, ours = medians = [1e3 * statistics.median(each) for each in spent.values()]
        difference = (got - expected).norm() / expected.norm()
        cells = "".join(f"{median:>12.3f}" for median in medians)
        print(f"{tokens:>12}{cells}{min(others) / ours:>11.2f}x{difference:>12.1e}")


if __name__ == "__main__":
    main()
