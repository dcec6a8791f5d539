"""Each file in cases/ is a model and a few calls on one session, and stands for a kind of fault."""

import json
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import anyshape

CASES = sorted(Path(__file__).with_name("cases").rglob("*.json"))


def tensor(spec):
    return np.array(spec["data"], spec["dtype"]).reshape(spec["shape"])


def assert_matches(arrays, specs):
    for array, expected in zip(arrays, map(tensor, specs), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(array, expected, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(array, expected, strict=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    case = json.loads(path.read_text(encoding="utf-8"))
    session = anyshape.InferenceSession(onnx.parser.parse_model(case["model"]).SerializeToString())
    kept = []
    for call in case["calls"]:
        feed = {name: tensor(spec) for name, spec in call["inputs"].items()}
        if "refused" in call:
            with pytest.raises(anyshape.InputError, match=call["refused"]):
                session.run(None, feed)
            continue
        kept.append((session.run(None, feed), call["outputs"]))
        assert_matches(*kept[-1])
        assert_matches(feed.values(), call["inputs"].values())
    for results, expected in kept:  # later calls must leave earlier results alone
        assert_matches(results, expected)
