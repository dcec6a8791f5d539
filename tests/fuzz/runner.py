"""Compare anyshape with onnxruntime on random graphs: python -m fuzz --seeds 0:2000"""

from __future__ import annotations

import argparse
import collections
import functools
import multiprocessing
import os
import tempfile
import textwrap
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from anyshape.compiler import PRECISIONS
from fuzz import oracle, reach
from fuzz.cases import case_of, disturbed, generate
from fuzz.compare import ENGINES, compare, describe, shrink
from fuzz.passes import first_wrong_pass
from fuzz.steps import STEPS

AGREED, RECOMPILED = "agreed", "agreed after a second compilation"
REFUSED, FAILED = "refused by onnxruntime", "failed"


def try_seed(seed: int, args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Yields, before each stage, the outcome that holds if the process dies in it."""
    yield REFUSED, ""
    g, outputs, _ = generate(seed, args.family)
    case = case_of(g, outputs)
    try:
        expected = oracle.answers(case.model, case.feeds)
    except oracle.RefusedError as error:
        yield REFUSED, str(error)
        return
    yield FAILED, describe(g, case)
    precision = PRECISIONS[1 + seed % 3] if args.lower_precisions else "full"
    engine = functools.partial(
        ENGINES[args.engine], target=args.target, general=args.general, precision=precision
    )
    doubtful = [disturbed(case, g) for _ in range(args.disturb)]
    verdict = compare(case, expected, engine, doubtful)
    if args.every_pass and not verdict.fault:
        fault = first_wrong_pass(case, expected, args.target, args.general)
        if fault:
            yield FAILED, f"{describe(g, case)}\n{fault}"
            return
    if not verdict.fault:
        yield AGREED if verdict.compilations == 1 else RECOMPILED, describe(g, case)
        return
    yield FAILED, f"{describe(g, case)}\n{verdict.fault}"
    case, fault = shrink(g, outputs, engine, doubtful)
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        onnx.save(case.model, args.save / f"{seed}.onnx")
        for number, feed in enumerate(case.feeds):
            np.savez(args.save / f"{seed}.feed{number}.npz", **feed)
    yield FAILED, (text := f"{describe(g, case)}\n{fault}")
    expected = oracle.answers(case.model, case.feeds)
    blame = first_wrong_pass(case, expected, args.target, args.general)
    yield FAILED, f"{text}\n{blame or 'no pass is at fault: the interpreter agrees after each'}"


def work(seeds: list[int], args: argparse.Namespace, pipe) -> None:
    warnings.simplefilter("ignore")
    for seed in seeds:
        with reach.recording() as reached:
            for outcome in try_seed(seed, args):
                pipe.send(outcome)
        pipe.send(reached)


def outcomes(
    args: argparse.Namespace, reached: collections.Counter[str]
) -> Iterator[tuple[int, str, str]]:
    """Runs the seeds in a child process, and goes on in a new one after a crash or a hang."""
    waiting = collections.deque(args.seeds)
    context = multiprocessing.get_context("spawn")
    while waiting:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(list(waiting), args, writer), daemon=True)
        child.start()
        writer.close()
        outcome, text, ending = FAILED, "", f"no answer in {args.timeout:g} s"
        try:
            while waiting and reader.poll(args.timeout):
                if isinstance(message := reader.recv(), tuple):
                    outcome, text = message
                else:
                    reached.update(message)
                    yield waiting.popleft(), outcome, text
        except EOFError:
            child.join()
            ending = f"the process ended with status {child.exitcode}"
            if child.exitcode == 1:  # a Python exception: the fault is the fuzzer's own
                outcome = FAILED
        child.kill()
        child.join()
        if waiting:
            yield waiting.popleft(), outcome, f"{text}\n{ending}"


def seed_list(text: str) -> list[int]:
    parts = [part.partition(":") for part in text.split(",")]
    return [seed for a, _, b in parts for seed in range(int(a), int(b or int(a) + 1))]


def main() -> int:
    families = sorted({each.family for each in STEPS})
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--seeds", type=seed_list, default="0:200", help="such as 0:200 or 7,31")
    parser.add_argument("--engine", choices=ENGINES, default="native")
    parser.add_argument("--target", default="cpu", help="such as cpu:haswell")
    parser.add_argument("--family", choices=families, action="append", default=[], help="favour it")
    parser.add_argument("--general", action="store_true", help="the program that assumes nothing")
    parser.add_argument("--lower-precisions", action="store_true", help="each seed draws one")
    parser.add_argument("--every-pass", action="store_true", help="also interpret after each pass")
    parser.add_argument("--disturb", type=int, default=0, help="doubtful feeds for each graph")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one graph")
    parser.add_argument("--save", type=Path, help="a folder for failing models and their feeds")
    parser.add_argument("--verbose", action="store_true", help="print every graph")
    args = parser.parse_args()
    seeds: dict[str, list[int]] = {each: [] for each in (AGREED, RECOMPILED, REFUSED, FAILED)}
    reached = collections.Counter(dict.fromkeys(sorted(reach.everything()), 0))
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANYSHAPE_CACHE_DIR"] = cache
        os.environ["MALLOC_PERTURB_"] = "129"  # glibc fills new memory, here with huge numbers
        for seed, outcome, text in outcomes(args, reached):
            seeds[outcome].append(seed)
            if args.verbose or outcome in (REFUSED, FAILED):
                print(f"seed {seed}: {outcome}\n{textwrap.indent(text, '    ')}", flush=True)
    if args.engine in ("native", "live"):
        rarest = ", ".join(f"{name} {count}" for name, count in reached.most_common()[:-13:-1])
        print(f"graphs that reached the rarest of {len(reached)} parts: {rarest}")
    for outcome, found in seeds.items():
        listed = ",".join(map(str, found[:40])) if outcome != AGREED else ""
        print(f"{len(found):>6} {outcome}  {listed}".rstrip())
    print(f"{(time.perf_counter() - began) / len(args.seeds):.2f} s per graph")
    return 1 if seeds[FAILED] else 0
