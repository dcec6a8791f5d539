#!/usr/bin/env python3
"""Draw the chart of the README from the output of race.py.

python benchmarks/race.py zoo | python benchmarks/chart.py docs/speed.svg
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Iterable

import matplotlib.pyplot as plt

BAR, DOT, INK = "#9ec5ea", "#14457a", "#222222"


def speed_ups(lines: Iterable[str]) -> dict[str, list[float]]:
    """For each model and feed, the faster peer's time over anyshape's."""
    models: dict[str, list[float]] = {}
    for line in lines:
        print(line, end="")
        words = line.split()
        if words[1:2] == ["anyshape"]:
            feeds = models[words[0]] = []
        elif "(ms)" in words:
            ours, *peers = map(float, words[2:])
            feeds.append(min(peers) / ours)
    return models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    output, models = parser.parse_args().output, speed_ups(sys.stdin)
    means = {name: statistics.geometric_mean(feeds) for name, feeds in models.items()}
    names = sorted(means, key=means.__getitem__)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "anyshape", "text.color": INK})
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    labels = [f"{name}   {means[name]:.2f}x" for name in names]
    axes.barh(labels, [means[name] - 1 for name in names], 0.7, left=1, color=BAR)
    for row, name in enumerate(names):
        axes.plot(models[name], [row] * len(models[name]), "o", color=DOT, markersize=3.5)
    axes.set_xscale("log")
    ticks = [1, 1.5, 2, 3, 5, 10]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(left=min(0.9, *(0.95 * min(feeds) for feeds in models.values())))
    axes.axvline(1, color=INK, linewidth=1)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.set_xlabel("Bars are geometric means, and each dot is one input shape.")
    figure.suptitle("Speed-up over the faster of onnxruntime and OpenVINO")
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main()
