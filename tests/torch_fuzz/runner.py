"""Compares each program with eager mode, in its results and in all that a caller can observe."""

import argparse
import dataclasses
import gc
import random
import warnings
from collections import Counter

import torch
from torch._dynamo import guards
from torch_modules import WAYS

from torch_fuzz.programs import generate, run

AGREED, PARTLY_EAGER, CRASHED = "agreed", "agreed, with a part left to PyTorch", "crashed"
NO_GRADIENT = "refused by eager mode"
OVERWRITTEN = "agreed until create_graph met an overwritten input"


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


def observe_gradients(model, module, call):
    """Those of some of the results and arguments, and in some calls their gradients in turn."""
    leaves, rng = [module.weight.requires_grad_()], random.Random(repr(call))
    module.state = module.state.detach()
    arguments = call.arguments(leaves)
    tensors = [*model(*arguments), *arguments[:2]]
    seen = {"the call": [(x.detach().clone(), x.requires_grad) for x in tensors]}
    used = [x for x in tensors if rng.random() < 0.7]
    for order in range(1, rng.choice([2, 2, 2, 3])):
        terms = [x * x * torch.arange(x.numel()).view(x.shape) / 2 for x in used if x.requires_grad]
        loss, keeps_graph = sum(x.sum() for x in (0 * leaves[0], *terms)), rng.random() < 0.25
        # Where a gradient is only zeros, torch's own formulas differ on whether it is there.
        used = seen[order] = torch.autograd.grad(
            loss, leaves, retain_graph=True, create_graph=keeps_graph, materialize_grads=True
        )
    return seen


def verdict(program, way, gradients=False):
    torch.compiler.reset()
    module, twin, model = program.module(), program.module(), None
    look, tolerance = (observe_gradients, 1e-5) if gradients else (observe, 0)
    with (
        torch.set_grad_enabled(gradients),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        for call in program.calls:
            try:
                wanted = look(twin, twin, call)
            except RuntimeError:
                if not gradients:
                    raise
                if model is None:  # such as a write to what the backward pass needs
                    return NO_GRADIENT
                break
            try:
                model = way(module, call.arguments()) if model is None else model
                got = look(model, module, call)
            except Exception as error:
                if "this backward pass needs it as it was" in str(error):
                    return OVERWRITTEN
                return f"{CRASHED} in {call}: {error!r:.400}"
            try:
                torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)
            except AssertionError as error:
                return f"wrong in {call}: {' '.join(str(error).split())}"
    left = [w for w in caught if "anyshape leaves" in str(w.message)]
    return PARTLY_EAGER if any("need gradients" not in str(w.message) for w in left) else AGREED


def crashes_in_torch(program, outcome, gradients):
    """Whether `torch.compile` raises the same error with torch's own backend."""
    return outcome.startswith(CRASHED) and verdict(program, aot_eager, gradients) == outcome


def aot_eager(module, _):
    return torch.compile(module, backend="aot_eager")


def has_failed(outcome):
    return outcome != NO_GRADIENT and not outcome.startswith(AGREED)


def reduced(program, way, gradients):
    """Drops every call, statement and result that the failure does not need."""
    for field in ("calls", "results", "lines"):
        for place in reversed(range(len(getattr(program, field)))):
            rest = getattr(program, field)[:place] + getattr(program, field)[place + 1 :]
            smaller = dataclasses.replace(program, **{field: rest})
            if rest and is_valid(smaller) and has_failed(verdict(smaller, way, gradients)):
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
    parser.add_argument("--gradients", action="store_true", help="compare gradients too")
    options, counts = parser.parse_args(), Counter()
    gradients = options.gradients
    # Dynamo flushes the CPU's caches after each trace, only to log how long its guards take.
    guards.profile_guard_manager = lambda *_: 0
    gc.freeze()
    for seed in options.seeds:
        program, way = generate(seed), way_of(seed)
        outcome = verdict(program, way, gradients)
        if crashes_in_torch(program, outcome, gradients):
            outcome = "crashed in torch's own tracer"
        elif has_failed(outcome):
            program = reduced(program, way, gradients) if options.reduce else program
            print(
                f"seed {seed}, through {list(WAYS)[seed % len(WAYS)]}:\n{program.source}",
                *program.calls,
                sep="\n",
            )
            outcome = verdict(program, way, gradients) if options.reduce else outcome
            print(outcome, end="\n\n", flush=True)
            outcome = "failed"
        counts[outcome] += 1
        if counts.total() % 100 == 0 or counts.total() == len(options.seeds):
            print(", ".join(f"{count} {name}" for name, count in counts.items()), flush=True)
    return int(counts["failed"] > 0)
