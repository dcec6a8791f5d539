#!/usr/bin/env python3
"""Show what each precision does to models of other families than the zoo's, and to weights.

A time is the least of calls that take turns. An error is the L2 norm of the difference from eager
mode's output, over that output's norm. With a zoo, it also prints the size of the packed weights.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from make_zoo import image_feeds, text_feeds
from piper import PiperVoice

import anyshape
from anyshape.compiler import PRECISIONS

FAMILIES = {
    "t5": "google-t5/t5-small",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "dinov2": "facebook/dinov2-small",
    "bart": "facebook/bart-large-mnli",
    "wav2vec2": "facebook/wav2vec2-base-960h",
}
TURNS = 7


def speech() -> torch.Tensor:
    """A sentence in a synthetic voice, at 16 kHz."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, _ = (hf_hub_download("rhasspy/piper-voices", voice + end) for end in ("", ".json"))
    (said,) = PiperVoice.load(path).synthesize(
        "The train to the coast leaves at a quarter past nine."
    )
    sound = torch.tensor(said.audio_float_array)[None, None]
    sound = torch.nn.functional.interpolate(
        sound, scale_factor=16_000 / said.sample_rate, mode="linear"
    )
    return (sound[0] - sound.mean()) / sound.std()


def subject(name: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    repo = FAMILIES[name]
    kind = transformers.T5EncoderModel if name == "t5" else transformers.AutoModel
    model = kind.from_pretrained(repo, dtype=torch.float32).eval()
    model = model.encoder if name == "bart" else model
    if name == "wav2vec2":
        return model, {"input_values": speech()}
    feeds = image_feeds((2, 224, 224)) if name == "dinov2" else text_feeds(repo, {"": [100, 100]})
    return model, next(iter(feeds.values()))


@torch.no_grad()
def compare(name: str) -> None:
    torch.manual_seed(0)
    module, feed = subject(name)
    exact = module(**feed)[0]
    models = [anyshape.compile(module, feed, precision=each, frozen=True) for each in PRECISIONS]
    times: list[list[float]] = [[] for _ in models]
    for _ in range(TURNS):
        for model, own in zip(models, times, strict=True):
            began = time.perf_counter()
            model(**feed)
            own.append(time.perf_counter() - began)
    errors = ((model(**feed)[0] - exact).norm() / exact.norm() for model in models)
    cells = (f"{min(times[0]) / min(t):.2f}x, {e:.1e}" for t, e in zip(times, errors, strict=True))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def weight_megabytes(path: Path, precision: str) -> float:
    (compiled,) = anyshape.compile(path, precision=precision)._programs.values()
    return sum(block.array.nbytes for block in compiled.executable._kept) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, action="append", help="default: all")
    parser.add_argument("zoo_models", type=Path, nargs="*", help="such as ZOO/bert")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"| | {' | '.join(PRECISIONS)} |")
    for folder in args.zoo_models:
        sizes = (weight_megabytes(folder / "model.onnx", each) for each in PRECISIONS)
        print(f"| {folder.name} | {' | '.join(f'{size:.1f} MB' for size in sizes)} |", flush=True)
    for name in args.family or FAMILIES:
        compare(name)


if __name__ == "__main__":
    main()
