"""A quick sample of the fuzzer, and proof that it can see faults."""

import collections
import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from anyshape.target import resolve_target
from fuzz import oracle
from fuzz.cases import case_of, generate
from fuzz.compare import Interpreter, compare, shrink
from fuzz.steps import STEPS, apply


def fuzz(*arguments):
    """In a process of its own, so that a crash fails one test."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "fuzz", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = (line.split(maxsplit=1) for line in result.stdout.splitlines()[-5:-1])
    return sum(int(number) for number, outcome in counts if outcome.startswith("agreed"))


def test_the_interpreter_agrees_with_onnxruntime():
    assert fuzz("--engine", "interpreter", "--seeds", "0:120") >= 115


def test_native_code_agrees_with_onnxruntime():
    assert fuzz("--seeds", "0:80", "--disturb", "4") >= 77


def test_live_weights_agree_with_onnxruntime():
    families = ["--family", "matmuls", "--family", "layers"]
    assert fuzz("--engine", "live", "--seeds", "0:30", *families) >= 28


def test_lower_precisions_stay_near_onnxruntime():
    assert fuzz("--lower-precisions", "--seeds", "0:18", "--family", "rounding") >= 17


def test_the_general_program_agrees_with_onnxruntime():
    assert fuzz("--seeds", "80:100", "--general") >= 18


@pytest.mark.parametrize("target", ["cpu:haswell", "cpu:x86-64"])
def test_narrower_vectors_agree_with_onnxruntime(target):
    if not resolve_target(target).runs_here:
        pytest.skip(f"this machine cannot run {target}")
    assert fuzz("--seeds", "100:125", "--target", target) >= 23


def test_a_seed_always_gives_the_same_case():
    first, second = (case_of(*generate(5)[:2]) for _ in range(2))
    assert first.model == second.model
    np.testing.assert_equal(first.feeds, second.feeds)


def test_every_step_gets_into_some_graph():
    """A step that onnxruntime always refused would otherwise test nothing, in silence."""
    missing = list(STEPS)
    for seed in range(500):
        g, _, taken = generate(seed)
        missing = [x for x in missing if x.name not in taken and not apply(g, x, g.pick(*g.pool))]
        if not missing:
            break
    assert not missing


def miscompiling(wrong, right):
    def engine(model):
        changed = type(model)()
        changed.CopyFrom(model)
        for node in changed.graph.node:
            node.op_type = wrong if node.op_type == right else node.op_type
        return Interpreter(changed, "cpu")

    return engine


@functools.cache
def graphs():
    return [generate(seed)[:2] for seed in range(150)]


@pytest.mark.xdist_group("planted faults")  # they share their graphs
@pytest.mark.parametrize(("wrong", "right"), [("Softsign", "Tanh"), ("Add", "Sub")])
def test_a_planted_fault_is_found_and_traced_to_its_node(wrong, right):
    engine, culprits = miscompiling(wrong, right), collections.Counter()
    for g, outputs in graphs():
        case = case_of(g, outputs)
        if any(node.op_type == right for node in case.model.graph.node):
            try:
                answers = oracle.answers(case.model, case.feeds)
            except oracle.RefusedError:  # there is nothing to compare with
                continue
            fault = compare(case, answers, engine).fault
            culprits[fault and shrink(g, outputs, engine)[0].model.graph.node[-1].op_type] += 1
    assert culprits.keys() <= {right, None}
    assert culprits[right] >= 0.7 * culprits.total() > 0
