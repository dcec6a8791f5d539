"""Compare anyshape with eager PyTorch on PyTorch's OpInfo samples: python -m opinfo"""

import argparse
import collections
import gc
import logging
import multiprocessing
import os
import re
import tempfile
import warnings

import torch

from opinfo.samples import DTYPES, draw, pairs
from opinfo.verdicts import CRASHED, EXACTER, FALLBACK, NATIVE, VERDICTS, WAYS, WRONG, judge

LEAST_RUN = 0.95


def work(jobs, args, pipe):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of OpInfo
    for name, dtype, way in jobs:
        samples = draw(name, dtype, args.seed, args.samples, args.special, args.gradients)
        judged = [(sample, judge(sample, way)) for sample in samples]
        pipe.send([(found[0], f"{sample}: {found[1]}") for sample, found in judged if found])


def outcomes(jobs, args):
    """Runs the jobs in a child process, and goes on in a new one after a crash or a hang."""
    waiting, context = collections.deque(jobs), multiprocessing.get_context("fork")
    while waiting:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(list(waiting), args, writer), daemon=True)
        child.start()
        writer.close()
        ending = f"no answer in {args.timeout:g} s"
        try:
            while waiting and reader.poll(args.timeout):
                found = reader.recv()
                yield waiting.popleft(), found
        except EOFError:
            child.join()
            ending = f"the process ended with status {child.exitcode}"
        child.kill()
        child.join()
        if waiting:
            yield waiting.popleft(), [(CRASHED, ending)]


def summary(title, counts):
    total = counts.total()
    share = (counts[NATIVE] + counts[FALLBACK] + counts[EXACTER]) / total
    parts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    print(f"{title}: {share:.1%} of {total} run; {parts}")
    return share


def main():
    parser = argparse.ArgumentParser(prog="python -m opinfo", description=__doc__)
    parser.add_argument("-k", default="", metavar="PATTERN", help="only operators that match it")
    parser.add_argument("--way", choices=WAYS, action="append", help="only this way in")
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="only this dtype")
    parser.add_argument("--samples", type=int, default=3, help="for each operator and dtype")
    parser.add_argument("--seed", type=int, default=0, help="picks the samples and their numbers")
    parser.add_argument("--special", action="store_true", help="with NaN, infinities and extremes")
    parser.add_argument("--gradients", action="store_true", help="compare the inputs' gradients")
    parser.add_argument("--shard", default="1/1", help="such as 2/8, for every eighth operator")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one operator")
    parser.add_argument("--verbose", action="store_true", help="print every sample")
    args = parser.parse_args()
    shard, shards = map(int, args.shard.split("/"))
    chosen = [
        p
        for p in pairs(args.gradients)
        if re.search(args.k, p[0]) and p[1] in (args.dtype or DTYPES)
    ]
    jobs = [(*pair, way) for pair in chosen[shard - 1 :: shards] for way in args.way or WAYS]
    by_sample = collections.defaultdict(collections.Counter)
    by_operator = collections.defaultdict(collections.Counter)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANYSHAPE_CACHE_DIR"] = cache
        for (name, dtype, way), found in outcomes(jobs, args):
            for verdict, text in found:
                by_sample[way][verdict] += 1
                if args.verbose or verdict not in (NATIVE, FALLBACK):
                    line = " ".join(text.split())[:600]
                    print(f"{verdict}: {name} {dtype} {way} {line}", flush=True)
            if found:
                by_operator[way][max((verdict for verdict, _ in found), key=VERDICTS.index)] += 1
    holds = bool(by_sample)
    for way, counts in by_sample.items():
        summary(f"{way}, samples", counts)
        share = summary(f"{way}, operators in each dtype, by their worst sample", by_operator[way])
        holds &= share >= LEAST_RUN and not counts[WRONG] + counts[CRASHED]
    return 0 if holds else 1
