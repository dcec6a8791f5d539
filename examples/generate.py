"""Generates text with SmolLM2, keeping its key-value cache in place.

    python examples/generate.py "Why is the sky blue?"

The first run exports the model to ONNX, which needs torch, transformers and onnxscript.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import anyshape


def export(model: Any, path: Path) -> None:
    """Writes a causal language model as one graph for both the prompt and the later steps."""
    import torch
    from transformers import DynamicCache

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, past: Any) -> Any:
            cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
            logits = self.model(input_ids, attention_mask, position_ids, cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    config = model.config
    slots = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    ids, mask = (torch.ones(2, length, dtype=torch.int64) for length in (3, 8))
    past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in slots]
    new = {0: "batch", 1: "seq"}
    torch.onnx.export(
        Step().eval(),
        (ids, mask, ids.cumsum(1) + 4, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past.{s}" for s in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * len(slots)),
        verbose=False,
    )


def generate(decoder: anyshape.Decoder, prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest next token, again and again."""
    decoding, tokens = decoder.start(), list(prompt)
    while True:
        logits = decoding.step(input_ids=[tokens], last=1)["logits"]
        tokens = [int(logits[0, -1].argmax())]
        yield tokens[0]


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--onnx", type=Path, default=Path("smollm2.onnx"), help="made if missing")
    parser.add_argument("--tokens", type=int, default=200)
    options = parser.parse_args()
    if not options.onnx.exists():
        export(AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"), options.onnx)
    tokenizer, decoder = (
        AutoTokenizer.from_pretrained(options.model),
        anyshape.Decoder(options.onnx),
    )
    chat = [{"role": "user", "content": options.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer: list[int] = []
    shown, began = "", time.perf_counter()
    for token in generate(decoder, prompt):
        if token == tokenizer.eos_token_id or len(answer) == options.tokens:
            break
        answer.append(token)
        text = tokenizer.decode(answer).rstrip("\ufffd")  # a character may span tokens
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print(f"\n{len(answer) / (time.perf_counter() - began):.0f} tokens/s", file=sys.stderr)


if __name__ == "__main__":
    main()
