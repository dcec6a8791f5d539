"""What a definition says must be what it gets, or be refused."""

import math

import numpy as np
import pytest
import torch

import anyshape
from anyshape import kit, ops
from anyshape.kit.registration import Registered
from anyshape.kit.torch_operator import torch_operator
from anyshape.kit.torch_schema import schema_of

X = np.float32([[0, 1, 2]])


def by_kernel(element):
    class Map(kit.Operator):
        name, inputs = "map", (kit.Input("x"),)

        def infer(self, call):
            return [call.x.type]

        def kernel(self, k, call, plan):
            with k.tasks(1), k.vector(call.x.count) as i:
                k.results[0][i] = k.number(element(k.reads(call.x)[i])).to(np.float32)

    return Registered(Map())(X)


def by_body(build):
    class Map(kit.Operator):
        name, inputs = "map", (kit.Input("x"),)

        def body(self, call):
            return [build(call.builder, call.x)]

    return Registered(Map())(X)


def test_numbers_are_compared_when_the_kernel_runs():
    assert by_kernel(lambda x: x == 1).tolist() == [[0, 1, 0]]
    assert by_kernel(lambda x: x != 1).tolist() == [[1, 0, 1]]


def test_fractions_without_a_dtype_are_not_truncated():
    with pytest.raises(anyshape.Error, match="have no dtype"):
        by_kernel(lambda x: (x > 0).choose(0.5, 1.5))
    with pytest.raises(anyshape.InputError, match="the dtype of a fraction"):
        by_body(lambda b, x: b.where(b.apply("lt", x, 1), 0, -math.inf))
    with pytest.raises(anyshape.Error, match=r"0\.5 would be truncated to int32"):
        by_kernel(lambda x: x.to(np.int32) * 0.5)
    with pytest.raises(anyshape.InputError, match=r"0\.5 would be truncated to int32"):
        by_body(lambda b, x: b.mul(b.cast(x, np.dtype(np.int32)), 0.5))
    assert by_kernel(lambda x: (x > 0).choose(x.like(0.5), 1.5)).tolist() == [[1.5, 0.5, 0.5]]


def test_an_inner_call_names_a_missing_attribute():
    with pytest.raises(anyshape.InputError, match="attribute k is required"):
        by_body(lambda b, x: kit.apply(b, ops.moe_gating_top_k, x)[0])


def test_an_attribute_means_the_same_whatever_was_compiled_before():
    k = torch.tensor(1)
    for expected in ([[2]], [[2, 1]]):
        assert ops.moe_gating_top_k(X, k=k)[1].tolist() == expected
        k += 1
    with pytest.raises(anyshape.InputError, match="k must be of type int"):
        ops.moe_gating_top_k(X, k=2.0)


def test_any_default_gives_a_schema_that_torch_reads():
    class Clip(kit.Operator):
        name, inputs = "clip", (kit.Input("x"),)
        attributes = (
            kit.Attribute("top", float, math.inf),
            kit.Attribute("axis", int, np.int64(1)),
            kit.Attribute("keeps", bool, np.True_),
            kit.Attribute("mode", str, np.str_("all")),
        )

    schema = torch._C.parse_schema(schema_of(Clip()))
    assert [x.default_value for x in schema.arguments] == [None, None, 1, True, "all"]


@pytest.mark.parametrize(("own", "operand"), [("soft-cap", "x"), ("my.cap", "x"), ("cap", "x-1")])
def test_a_name_that_torch_cannot_take_is_explained(own, operand):
    class Cap(kit.Operator):
        name, inputs = own, (kit.Input(operand),)

        def reference(self, x):
            return x

    assert Registered(Cap())(X).tolist() == X.tolist()
    with pytest.raises(anyshape.Error, match=f"'{own}' of .*Cap: .* must be ASCII identifiers"):
        torch_operator(Cap())
