"""Depth costs neither the stack nor exponential time."""

import functools

import numpy as np
import onnx.parser
import pytest
from native import Native

import anyshape


def compiled(text):
    header = '<ir_version: 9, opset_import: ["" : 20]> deep '
    return anyshape.compile(onnx.parser.parse_model(header + text))


def repeated(step, count):
    """`step` leads from `w{i}` to `w{j}`."""
    return " ".join(step.format(i=i, j=i + 1) for i in range(count))


def test_merged_weights_may_come_from_a_chain_that_uses_each_value_twice():
    model = compiled(f"""
    (float[n, 64] x) => (float[n, 64] y, float[n, 64] z)
        <float zero = {{0}}, float count = {{4096}}, float one = {{1}}, int64[2] rows = {{64, 64}}>
    {{
        flat = Range(zero, count, one)
        w0 = Reshape(flat, rows)
        {repeated("t{i} = Sign(w{i}) w{j} = Add(w{i}, t{i})", 40)}
        y = MatMul(x, w40)
        z = MatMul(x, w1)
    }}""")
    results, start = model(np.eye(64, dtype=np.float32)), np.arange(4096).reshape(64, 64)
    np.testing.assert_array_equal(results["y"], start + 40 * np.sign(start))
    np.testing.assert_array_equal(results["z"], start + np.sign(start))


def test_a_region_may_capture_the_end_of_a_long_static_chain():
    model = compiled(f"""
    (float[4096] x, bool add) => (float[4096] y)
        <float zero = {{0}}, float count = {{4096}}, float one = {{1}}>
    {{
        w0 = Range(zero, count, one)
        {repeated("w{j} = Add(w{i}, one)", 600)}
        y = If(add) <
            then_branch = added () => (float[4096] sum) {{ sum = Add(x, w600) }},
            else_branch = kept () => (float[4096] same) {{ same = Identity(x) }}
        >
    }}""")
    np.testing.assert_array_equal(model(np.ones(4096, np.float32), True)["y"], np.arange(601, 4697))


def test_a_size_may_use_each_of_its_parts_twice():
    step = "t{i} = Div(w{i}, three) u{i} = Mod(w{i}, prime) w{j} = Add(t{i}, u{i})"
    model = compiled(f"""
    (float[n] x) => (float[?] y) <int64[1] three = {{3}}, int64[1] prime = {{101}}>
    {{
        w0 = Shape(x)
        {repeated(step, 200)}
        y = ConstantOfShape(w200)
    }}""")
    size = 300
    for _ in range(200):
        size = size // 3 + size % 101
    assert model(np.ones(300, np.float32))["y"].shape == (size,)
    assert len(model.outputs[0].shape[0]) < 30_000


def test_a_chain_of_slices_does_not_nest_its_size():
    model = compiled(f"""
    (float[n] w0) => (float[?] w500) <int64[1] first = {{1}}, int64[1] last = {{-1}}>
    {{
        {repeated("w{j} = Slice(w{i}, first, last)", 500)}
    }}""")
    assert model.outputs[0].shape == ("max(n - 1000, 0)",)
    for n in (0, 999, 1003):
        x = np.arange(n, dtype=np.float32)
        np.testing.assert_array_equal(model(x)["w500"], x[500:-500])


def test_a_chain_of_broadcasts_takes_any_of_its_sizes_as_one():
    inputs, nodes = repeated("float[?, 2] x{i},", 70), repeated("w{j} = Add(w{i}, x{i})", 70)
    model = compiled(f"({inputs} float[?, 2] w0) => (float[?, 2] w70) {{ {nodes} }}")
    for long in ([], [0], [33], [69, 70], range(71)):
        arrays = [np.full((5 if n in long else 1, 2), n, np.float32).cumsum(0) for n in range(71)]
        np.testing.assert_array_equal(model(*arrays)["w70"], sum(arrays))
    assert model.stats.compilations == 1
    arrays[60] = arrays[60][:3]
    with pytest.raises(anyshape.InputError, match=r"is 3 .*'x60'.* a computed size is 5"):
        model(*arrays)


@pytest.mark.parametrize("is_chained", [False, True])
def test_the_pieces_of_a_long_concatenation_share_code(is_chained):
    def build(b, *pieces):
        if is_chained:
            return functools.reduce(lambda *pair: b.concat(pair, 1), pieces)
        return b.concat(pieces, 1)

    native = Native(build, *(("n", f"m{piece}") for piece in range(50)))
    native.check(n=3, **{f"m{piece}": piece * 7 % 20 for piece in range(50)})
    assert len(native.program.kernels) <= 2
