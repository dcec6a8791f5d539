"""The node tests of the onnx package, compiled. All pass but those in node_test_outcomes.toml."""

import re
import tomllib
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import anyshape
from anyshape.runtime import random_numbers

SHARDS = 16
LISTED = tomllib.loads(Path(__file__).with_name("node_test_outcomes.toml").read_text("utf-8"))
EXPECTED = {
    f"test_{name}": (outcome, group.get("message", ""))
    for outcome, groups in LISTED.items()
    for group in groups
    for name in group["tests"]
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


@pytest.fixture(autouse=True)
def repeatable_draws(cases, monkeypatch):
    """Unseeded, the ten draws of a Bernoulli test would now and then be the expected ones."""
    monkeypatch.setattr(random_numbers, "os", SimpleNamespace(urandom=bytes))


def as_array(data):
    if isinstance(data, list):
        return list(map(as_array, data))
    return (
        onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.array(data)
    )


def agrees(got, expected, rtol, atol):
    if isinstance(expected, list):
        pairs = zip(got, expected, strict=False)
        return len(got) == len(expected) and all(agrees(*pair, rtol, atol) for pair in pairs)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if "float" not in expected.dtype.name:
        return np.array_equal(got, expected)
    if expected.dtype.name == "bfloat16":
        rtol = max(rtol, 2**-6)  # as in onnx's own runner
    return np.allclose(got.astype(float), expected.astype(float), rtol, atol, equal_nan=True)


def outcome_of(case):
    """One of passes, falls_back, differs and refused, with the message of a refusal."""
    try:
        model = anyshape.compile(case.model, threads=1)
        for inputs, outputs in case.data_sets:
            names = (info.name for info in case.model.graph.input)
            results = model(dict(zip(names, map(as_array, inputs), strict=True)))
            for info, expected in zip(case.model.graph.output, outputs, strict=True):
                if not agrees(results[info.name], as_array(expected), case.rtol, case.atol):
                    return "differs", ""
    except anyshape.ModelError as error:
        return "refused", str(error)
    return "falls_back" if model.stats.fallbacks else "passes", ""


@pytest.mark.parametrize("shard", range(SHARDS))
def test_outcomes_are_as_listed(cases, shard):
    surprises = {}
    for case in cases[shard::SHARDS]:
        outcome, message = outcome_of(case)
        expected, pattern = EXPECTED.get(case.name, ("passes", ""))
        if outcome != expected or not re.search(pattern, message):
            surprises[case.name] = f"{outcome} {message}"
    assert not surprises
