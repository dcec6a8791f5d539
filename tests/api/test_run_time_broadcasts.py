"""Sizes that may or may not broadcast are checked wherever code relies on it."""

import numpy as np
import onnx.parser
import pytest

import anyshape


def compiled(text):
    header = '<ir_version: 9, opset_import: ["" : 20]> broadcasts '
    return anyshape.compile(onnx.parser.parse_model(header + text))


def ones(*shape):
    return np.ones(shape, np.float32)


def test_an_operand_must_fit_a_size_that_is_known_to_exceed_one():
    model = compiled("""
    (float[n, 4] x, float[4, 3] w, float[m, 3] bias) => (float[?, 3] y)
        <int64[4] rows = {1, 0, 1, 0}>
    {
        padded = Pad(x, rows)
        y = Gemm(padded, w, bias)
    }""")
    with pytest.raises(anyshape.InputError, match="axis 0 of input 'bias'"):
        model(ones(3, 4), ones(4, 3), ones(2, 3))
    for rows in (1, 5):
        assert model(ones(3, 4), ones(4, 3), ones(rows, 3))["y"][:, 0].tolist() == [1, 5, 5, 5, 1]


def test_a_loop_that_never_runs_does_not_vouch_for_its_broadcasts():
    model = compiled("""
    (float[n] x, float[m] s, int64 count) => (float[?] y) <bool go = {1}, int64[1] first = {0}>
    {
        stack = Loop(count, go) <body = step (int64 i, bool before) => (bool after, float[?] sum) {
            after = Identity(before)
            sum = Add(x, s)
        }>
        total = ReduceSum<keepdims = 0>(stack, first)
        y = Add(total, x)
    }""")
    with pytest.raises(anyshape.InputError, match="node 'y'"):
        model(ones(2), ones(300), 0)
    assert model(ones(2), ones(1), 3)["y"].tolist() == [7, 7]


def test_a_broadcast_in_one_branch_does_not_give_the_other_its_size():
    model = compiled("""
    (float[n] x, float[m] s) => (float[?] y) <int64 two = {2}>
    {
        count = Size(x)
        few = Less(count, two)
        y = If(few) <
            then_branch = added () => (float[?] sum) { sum = Add(x, s) },
            else_branch = kept () => (float[?] negated) { negated = Neg(x) }
        >
    }""")
    for n, m, expected in [(1, 4, [2] * 4), (3, 5, [-1] * 3), (3, 2, [-1] * 3)]:
        assert model(ones(n), ones(m))["y"].tolist() == expected
