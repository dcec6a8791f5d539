#!/usr/bin/env python3
"""Time SmolLM2's first token after `accelerate`, and a step at 4,000 positions.

Run it twice with one ANYSHAPE_CACHE_DIR that starts empty. The step is set beside the time that all
threads take to read as many bytes as the weights and the KV cache have; the two take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import transformers

import anyshape

NAME, POSITIONS, TURNS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4000, 30


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", choices=["full", "half", "int8", "int4"])
    precision = parser.parse_args().precision
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokens = torch.randint(100, 20_000, (1, POSITIONS))

    def write(count: int) -> dict[str, object]:
        return model.generate(tokens[:, :count], max_new_tokens=1, return_dict_in_generate=True)

    first = seconds(lambda: (anyshape.accelerate(model, precision=precision), write(16)))
    print(f"first token: {first:.1f} s")
    ((name, cache),) = (x for x in write(POSITIONS).items() if isinstance(x[1], transformers.Cache))
    ((replay,),) = model.forward._compiled.library.replays.values()
    size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    size += sum(block.array.nbytes for block in replay.model._usual.executable._kept)
    size += sum(x.nbytes for x in model.parameters()) * (precision == "full")
    memory, position = torch.ones(size // 4), torch.tensor([[POSITIONS]])
    options = {name: cache, "logits_to_keep": 1, "use_cache": True, "return_dict": True}
    calls = lambda: model(tokens[:, :1], position_ids=position, **options), memory.sum
    turns = [list(map(seconds, calls)) for _ in range(TURNS)]
    step, reading = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    print(f"a step: {step:.1f} ms; reading {size / 1e6:.0f} MB: {reading:.1f} ms")


if __name__ == "__main__":
    main()
