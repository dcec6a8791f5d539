"""The checkers must find planted faults."""

import numpy as np
import pytest

import anyshape
from anyshape import kit
from anyshape.kit.registration import Registered

ASCEND = kit.Target.named("ascend910b")


def doubling(factor=2, overrun=0, buffer=8):
    class Doubling(kit.Operator):
        name = "doubling"
        inputs = (kit.Input("x", ("float32",)),)

        def infer(self, call):
            return [call.x.type]

        def kernel(self, k, call, plan):
            with k.tasks(1):
                k.local(np.float32, buffer)
                with k.vector(call.x.count + overrun) as i:
                    k.results[0][i] = k.reads(call.x)[i] * factor

        def reference(self, x):
            return 2 * x

        def examples(self, random, size):
            yield {"x": random.standard_normal(size, np.float32)}

    return Registered(Doubling())


def test_a_right_kernel_passes():
    assert kit.check(doubling(buffer=188 * 256), [0, 1, 17], ASCEND) == 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"factor": 2.01}, "where the reference has"),
        ({"overrun": 1}, "touches element 0 of x, which has 0"),
        ({"buffer": 188 * 256 + 1}, "must fit the budget of ascend910b"),
    ],
)
def test_a_wrong_kernel_is_found(fault, message):
    with pytest.raises(anyshape.Error, match=message):
        kit.check(doubling(**fault), target=ASCEND)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"buffers": {"a": 188 * 1024 - 33, "b": 33}}, "buffers take"),
        ({"units": 101}, "take 100 of 101 units"),
        ({"shares": kit.Shares.of(100, 49)}, "launches 49 of 48"),
        ({"units": 3, "shares": kit.Shares(3, 4, 0, 3)}, "has no task"),
        ({"task_units": 0}, "a task is empty"),
    ],
)
def test_a_wrong_plan_is_found(change, message):
    stage = kit.Stage("stage", 100, kit.Shares.of(100, 48), 2, {"a": 188 * 1024})
    assert stage.violations(ASCEND) == []
    (violation,) = stage._replace(**change).violations(ASCEND)
    assert message in violation


def test_bad_arguments_are_named():
    x = np.ones(3, np.float32)
    for arguments, named, message in [
        ((), {}, "input x is required"),
        ((x, x), {}, "takes 1 arguments"),
        ((x,), {"x": x}, "two values for x"),
        ((x,), {"y": 1}, "no argument y"),
        ((x.astype(int),), {}, "dtype of x must be float32"),
    ]:
        with pytest.raises(anyshape.InputError, match=message):
            doubling()(*arguments, **named)
