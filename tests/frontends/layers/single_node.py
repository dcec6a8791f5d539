"""Compiles a model of one node once, and compares it with onnxruntime at several sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from fuzz import oracle
from onnx import helper, numpy_helper

import anyshape

MICROSOFT = "com.microsoft"


@dataclass
class Fed:
    """A graph input. A name in its shape is looked up in the sizes of each call."""

    shape: tuple[int | str, ...]
    dtype: type = np.float32
    make: Callable | None = None  # (shape, sizes) -> values

    def draw(self, sizes):
        shape = [sizes.get(size, size) for size in self.shape]
        if self.make is None:
            return random(*shape, dtype=self.dtype)
        return np.asarray(self.make(shape, sizes), self.dtype).reshape(shape)


def fed(*shape, dtype=np.float32, make=None):
    return Fed(shape, dtype, make)


def numbers(shape):
    return np.random.default_rng([len(shape), *shape, next(_draws)])


def restart_draws():
    global _draws
    _draws = iter(range(10**9))


def random(*shape, dtype=np.float32):
    if dtype is bool:
        return np.asarray(numbers(shape).random(shape) < 0.7)
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return np.asarray(numbers(shape).integers(limits.min, limits.max, shape, dtype, True))
    return np.asarray(numbers(shape).standard_normal(shape), dtype)


def between(low, high):
    """A `make` for numbers from `low` up to but without `high`, either of which may be a name."""
    return lambda shape, sizes: numbers(shape).uniform(
        sizes.get(low, low), sizes.get(high, high), shape
    )


def floats(*values):
    return np.array(values, np.float32)


def calls(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def model_of(op_type, operands, outputs=1, opset=21, domain="", **attributes):
    """An operand is a `Fed`, a constant array, or None for one that is left out."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(operands)]
    inputs, constants = [], []
    for name, x in zip(names, operands, strict=True):
        if isinstance(x, Fed):
            element = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
            inputs.append(helper.make_tensor_value_info(name, element, x.shape))
        elif x is not None:
            constants.append(numpy_helper.from_array(np.asarray(x), name))
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    declared = [onnx.ValueInfoProto(name=name) for name in results]
    return oracle.model_of(helper.make_graph([node], op_type, inputs, declared, constants), opset)


def feed_of(operands, sizes):
    return {f"x{i}": x.draw(sizes) for i, x in enumerate(operands) if isinstance(x, Fed)}


def check(op_type, operands, sizes, *, tolerance=2e-5, steps=0, peer=oracle.answers, **options):
    feeds = [feed_of(operands, each) for each in sizes]
    compare(model_of(op_type, operands, **options), feeds, tolerance, steps, peer)


def compare(model, feeds, tolerance=2e-5, steps=0, peer=oracle.answers):
    """Floats may differ by `tolerance` of the largest one, and integers by `steps`."""
    compiled = anyshape.compile(model)
    for feed, wanted in zip(feeds, peer(model, feeds), strict=True):
        for got, want in zip(compiled(feed).values(), wanted, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            peak = np.abs(want[np.isfinite(want)], dtype=float).max(initial=1e-3)
            slack = tolerance * peak if want.dtype.kind == "f" else steps
            np.testing.assert_allclose(got.astype(float), want.astype(float), 0, slack)
    assert compiled.stats.compilations == 1
    assert not compiled.stats.fallbacks


restart_draws()
