"""Faults that the fuzzer has found, cut down. A seed would change with the generators."""

import numpy as np
import onnx.parser
import pytest
from fences import fenced

import anyshape
from fuzz import oracle

# The graph, and the shapes of its float inputs in each call.
FOUND = {
    "fusion ends where a result is empty at the estimated sizes": (
        """(float[n, m] x) => (float[?, ?] y) <int64[1] last = {-1}, int64[1] one = {1}> {
            first = Slice(x, last, one, one)
            y = Erf(first)
        }""",
        [[(3, 1)], [(3, 2)], [(0, 1)]],
    ),
    "a kernel joins its sibling ahead of the static value that it reads": (
        """(float[n, 2, 1] x) => (float[n, 2, 1] y) <float[2] g = {2, 3}, float[2] b = {5, 7}> {
            y = InstanceNormalization(x, g, b)
        }""",
        [[(3, 2, 1)]],
    ),
    "a load runs ahead of an empty reduction, whose axis has at most one element": (
        """(float[n, m] x, float[n] v) => (float[?, ?] y, float[?] z, float[?, ?] p)
                <int64[1] from = {5}, int64[1] to = {6}> {
            row = Slice(x, from, to)
            y = ReduceSum(row)
            one = Slice(v, from, to)
            z = ReduceSum(one)
            column = Transpose(row)
            squares = Mul(column, one)
            p = ReduceSum(squares)
        }""",
        [[(7, 3), (7,)], [(5, 3), (5,)], [(0, 40), (0,)]],
    ),
    "a long vector of sizes is one nested choice": (
        """(float[250, n] x) => (int64[?] y, int64[?] z) <int64 zero = {0}, int64 one = {1}> {
            shape = Shape(x)
            n = Gather(shape, one)
            rows = Gather(shape, zero)
            end = Add(n, rows)
            y = Range(n, end, one)
            z = Mul(y, y)
        }""",
        [[(250, 3)], [(250, 0)]],
    ),
}


@pytest.mark.parametrize(("graph", "calls"), FOUND.values(), ids=FOUND)
def test_it_agrees_with_onnxruntime(graph, calls):
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> found {graph}')
    model, generator = anyshape.compile(proto), np.random.default_rng(0)
    feeds = [
        {
            info.name: fenced(generator.standard_normal(shape, np.float32))
            for info, shape in zip(model.inputs, shapes, strict=True)
        }
        for shapes in calls
    ]
    for feed, wants in zip(feeds, oracle.answers(proto, feeds), strict=True):
        for got, want in zip(model(feed).values(), wants, strict=True):
            np.testing.assert_allclose(got, want, 1e-5, 1e-5, strict=True)
