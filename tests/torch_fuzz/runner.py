"""Compares each program with eager mode, in its results and in all that a caller can observe."""

import argparse
import dataclasses
import gc
import warnings
from collections import Counter

import torch
from torch._dynamo import guards
from torch_modules import WAYS

from torch_fuzz.programs import generate, run

AGREED, PARTLY_EAGER, CRASHED = "agreed", "agreed, with a part left to PyTorch", "crashed"


def observe(model, module, call):
    """The results, arguments and state; and all of them again after a write to each result."""
    arguments = call.arguments()
    results = model(*arguments)
    bases = [x if x._base is None else x._base for x in arguments[:2]]
    tensors = [*results, *bases, module.state]
    seen = [x.clone() for x in tensors]
    for step, x in enumerate(results, 1):
        if 0 not in x.stride():
            x.add_(100 * step)
    return {"the call": seen, "a write to its results": [x.clone() for x in tensors]}


@torch.no_grad()
def verdict(program, way):
    torch.compiler.reset()
    module, twin, model = program.module(), program.module(), None
    with warnings.catch_warnings(record=True, action="always") as caught:
        for call in program.calls:
            wanted = observe(twin, twin, call)
            try:
                model = way(module, call.arguments()) if model is None else model
                got = observe(model, module, call)
            except Exception as error:
                return f"{CRASHED} in {call}: {error!r:.400}"
            try:
                torch.testing.assert_close(got, wanted, rtol=0, atol=0)
            except AssertionError as error:
                return f"wrong in {call}: {' '.join(str(error).split())}"
    return PARTLY_EAGER if any("anyshape leaves" in str(w.message) for w in caught) else AGREED


def crashes_in_torch(program, outcome):
    """Whether `torch.compile` raises the same error with torch's own backend."""
    return outcome.startswith(CRASHED) and verdict(program, aot_eager) == outcome


def aot_eager(module, _):
    return torch.compile(module, backend="aot_eager")


def reduced(program, way):
    """Drops every call, statement and result that the failure does not need."""
    for field in ("calls", "results", "lines"):
        for place in reversed(range(len(getattr(program, field)))):
            rest = getattr(program, field)[:place] + getattr(program, field)[place + 1 :]
            smaller = dataclasses.replace(program, **{field: rest})
            if rest and is_valid(smaller) and not verdict(smaller, way).startswith(AGREED):
                program = smaller
    return program


def is_valid(program):
    try:
        return None not in run([*program.lines, *program.results], program.calls)
    except NameError:
        return False


def way_of(seed):
    return list(WAYS.values())[seed % len(WAYS)]


def seeds(text):
    return range(*map(int, text.split(":"))) if ":" in text else list(map(int, text.split(",")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0:100", help="as 0:5000 or 7,31")
    parser.add_argument("--reduce", action="store_true", help="cut each failing program down")
    options, counts = parser.parse_args(), Counter()
    # Dynamo flushes the CPU's caches after each trace, only to log how long its guards take.
    guards.profile_guard_manager = lambda *_: 0
    gc.freeze()
    for seed in options.seeds:
        program, way = generate(seed), way_of(seed)
        outcome = verdict(program, way)
        if crashes_in_torch(program, outcome):
            outcome = "crashed in torch's own tracer"
        elif not outcome.startswith(AGREED):
            program = reduced(program, way) if options.reduce else program
            print(
                f"seed {seed}, through {list(WAYS)[seed % len(WAYS)]}:\n{program.source}",
                *program.calls,
                sep="\n",
            )
            print(verdict(program, way) if options.reduce else outcome, end="\n\n", flush=True)
            outcome = "failed"
        counts[outcome] += 1
        if counts.total() % 100 == 0 or counts.total() == len(options.seeds):
            print(", ".join(f"{count} {name}" for name, count in counts.items()), flush=True)
    return int(counts["failed"] > 0)
