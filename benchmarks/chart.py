#!/usr/bin/env python3
"""Draw the chart of the README from outputs of race.py. Each gets a panel, named after its file.

python benchmarks/chart.py docs/speed.svg zoo.txt wild.txt --cpu "2 Zen 5 cores"
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

BAR, DOT, INK = "#9ec5ea", "#14457a", "#222222"


def speed_ups(lines: Iterable[str]) -> dict[str, list[float]]:
    """For each model and feed, the faster peer's time over anyshape's."""
    models: dict[str, list[float]] = {}
    for line in lines:
        words = line.split()
        if words[1:2] == ["anyshape"]:
            feeds = models[words[0]] = []
        elif "(ms)" in words:
            ours, *peers = map(float, words[2:])
            feeds.append(min(peers) / ours)
    return models


def draw(axes: Any, title: str, models: dict[str, list[float]]) -> None:
    means = {name: statistics.geometric_mean(feeds) for name, feeds in models.items()}
    names = sorted(means, key=means.__getitem__)
    labels = [f"{name}   {means[name]:.2f}x" for name in names]
    axes.barh(labels, [means[name] - 1 for name in names], 0.7, left=1, color=BAR)
    for row, name in enumerate(names):
        axes.plot(models[name], [row] * len(models[name]), "o", color=DOT, markersize=3.5)
    axes.axvline(1, color=INK, linewidth=1)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.set_title(f"{title}: {statistics.geometric_mean(means.values()):.2f}x", loc="left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("races", nargs="+", type=Path)
    parser.add_argument("--cpu", required=True, help="what the races ran on")
    args = parser.parse_args()
    zoos = {path.stem: speed_ups(path.read_text().splitlines()) for path in args.races}
    heights = [len(models) for models in zoos.values()]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "anyshape", "text.color": INK})
    figure = plt.figure(figsize=(7.5, 1 + 0.28 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(zoos), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, models) in zip(panels, zoos.items(), strict=True):
        draw(axes, title, models)
    least = min(ratio for models in zoos.values() for feeds in models.values() for ratio in feeds)
    ticks = [1, 1.5, 2, 3, 5, 10]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(left=min(0.9, 0.95 * least))
    axes.set_xlabel("Bars are geometric means, and each dot is one input shape.")
    figure.suptitle(f"Speed-up over the faster of onnxruntime and OpenVINO, on {args.cpu}")
    figure.savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
