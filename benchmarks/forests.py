#!/usr/bin/env python3
"""Race scikit-learn's tree ensembles, as skl2onnx exports them by default, against onnxruntime.

    forests.py                      # prints a Markdown table
    forests.py -k boosting --threads 2 --folder exports

A figure is onnxruntime's median time of `InferenceSession.run` over anyshape's. The engines take
turns, and the calls cycle through different rows, so that no branch predictor learns their paths.
On one thread the time is CPU time, which other processes disturb less.
The exit status is 1 if results differ, or if a figure is under `--at-least`.
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from sklearn import ensemble, tree

import anyshape

FEATURES, SAMPLES = 30, 10_000
ROWS = (1, 10, 100, 1_000, 20_000)
TURNS, TURN_SECONDS = 5, 0.04
SETTLING_SECONDS = 0.06  # an engine's workers spin for a while after its last call

# Each estimator with its number of classes, which is 0 for a regressor.
MODELS: dict[str, tuple[Callable[[], Any], int]] = {
    "random forest, grown, 2 classes": (ensemble.RandomForestClassifier, 2),
    "random forest, grown, 10 classes": (ensemble.RandomForestClassifier, 10),
    "random forest, depth 6, 3 classes": (lambda: ensemble.RandomForestClassifier(max_depth=6), 3),
    "extra trees, grown, regressor": (ensemble.ExtraTreesRegressor, 0),
    "boosting, depth 3, 2 classes": (
        lambda: ensemble.GradientBoostingClassifier(max_features=5),
        2,
    ),
    "boosting, depth 3, regressor": (lambda: ensemble.GradientBoostingRegressor(max_features=5), 0),
    "histogram boosting, 5 classes": (ensemble.HistGradientBoostingClassifier, 5),
    "one tree, grown, 2 classes": (tree.DecisionTreeClassifier, 2),
}


def features(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((count, FEATURES), np.float32)


def exported(name: str, folder: Path) -> Path:
    path = folder / f"{re.sub(r'[^a-z0-9]+', '_', name)}.onnx"
    if not path.exists():
        (make, classes), x = MODELS[name], features(SAMPLES, 0)
        y = (
            x @ (1 / np.arange(1, FEATURES + 1))
            + x[:, 0] * x[:, 1]
            + features(SAMPLES, 1)[:, 0] / 2
        )
        if classes:
            y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
        model = make().set_params(random_state=0).fit(x, y)
        path.write_bytes(to_onnx(model, x[:1]).SerializeToString())
    return path


def scores(outputs: list[Any]) -> np.ndarray:
    last = outputs[-1]
    return np.array([[*row.values()] for row in last]) if isinstance(last, list) else last


def race(sessions: list[Any], rows: int, clock: Callable[[], float]) -> list[float]:
    """The median seconds of a call for each session."""
    feeds = [{"X": x} for x in features(max(rows, 4_000), 2).reshape(-1, rows, FEATURES)]
    times: list[list[float]] = [[] for _ in sessions]
    for _ in range(TURNS):
        for session, own in zip(sessions, times, strict=True):
            time.sleep(SETTLING_SECONDS)
            session.run(None, feeds[-1])
            end = clock() + TURN_SECONDS
            while (began := clock()) < end:
                session.run(None, feeds[len(own) % len(feeds)])
                own.append(clock() - began)
    return [float(np.median(own)) for own in times]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-k", default="", help="only the models whose names match")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="keeps the exports for the next run")
    parser.add_argument("--at-least", type=float, default=1.0)
    args = parser.parse_args()
    print(f"| Model | File | {' | '.join(f'{rows:,}' for rows in ROWS)} |")
    print("|---" * (2 + len(ROWS)) + "|")
    holds, clock = True, time.thread_time if args.threads == 1 else time.perf_counter
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        for name in filter(re.compile(args.k).search, MODELS):
            path, sessions = exported(name, folder), []
            for engine in (anyshape, onnxruntime):
                options = engine.SessionOptions()
                options.intra_op_num_threads = args.threads
                sessions.append(engine.InferenceSession(str(path), options))
            own, theirs = (scores(each.run(None, {"X": features(1000, 3)})) for each in sessions)
            agrees, cells = np.allclose(own, theirs, 1e-4, 1e-5), []
            for rows in ROWS:
                ours, peers = race(sessions, rows, clock)
                cells.append(f"{peers / ours:.2f}x of {peers * 1e6:,.0f}" if agrees else "differs")
                holds &= agrees and peers / ours >= args.at_least
            print(
                f"| {name} | {path.stat().st_size / 1e6:.1f} MB | {' | '.join(cells)} |", flush=True
            )
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
