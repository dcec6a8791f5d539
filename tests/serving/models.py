"""Tiny models for these tests."""

import numpy as np
import onnx.parser

import anyshape

# Its memory grows with the square of its inputs.
OUTER = """g (float[n, 1] a, float[1, m] b) => (float[n, m] y)
    { sum = Add(a, b)  rows = Softmax(sum)  y = Softmax<axis = 0>(rows) }"""
LOOP = """g (int64 count, float[n] x) => (float[n] y) <float one = {1}> { y = Loop(count, , x)
    <body = again (int64 i, bool on, float[n] s) => (bool on, float[n] t) { t = Add(s, one) }> }"""
# One kernel, whose work is the product of the two lengths.
PAIRS = """g (float[n, 1] a, float[1, m] b) => (float[n, 1] y) <int64[1] axis = {1}>
    { product = Mul(a, b)  waves = Tanh(product)  y = ReduceSum(waves, axis) }"""
# It appends each step's values to its cache, and returns their sum so far.
DECODER = """g (float[batch, seq, 4] x, float[batch, past, 4] cache)
    => (float[batch, 1, 4] y, float[batch, total, 4] present) <int64[1] axis = {1}>
    { present = Concat<axis = 1>(cache, x)  y = ReduceSum(present, axis) }"""


def parse(text, opset=20):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    return onnx.parser.parse_model(f"{header} {text}")


def compiled(text, **options):
    return anyshape.compile(parse(text), **options)


def outer_feed(n, m=None):
    a, b = (np.linspace(0, 1, size, dtype=np.float32) for size in (n, m or n))
    return {"a": a[:, None], "b": b[None]}
