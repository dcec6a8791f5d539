"""Plans for every target. `ANYSHAPE_PLANS=100000 pytest tests/ops/test_tiling.py` tries more."""

import json
import os
import random

import numpy as np
import pytest
from typer.testing import CliRunner

from anyshape import kit, ops
from anyshape.cli import app
from anyshape.kit.checker import compare
from anyshape.kit.plans import plan_for
from anyshape.ops.scatter.gradient_plan import LINE, gradient_stages, plan_gradient
from anyshape.ops.scatter.layout import Layout

ASCEND = ["ascend910b", "ascend910_93", "ascend950"]
PLANS = int(os.environ.get("ANYSHAPE_PLANS", 3000))


def some_size(rng, largest):
    return rng.choice([0, 1, 1, 1, 8]) if rng.random() < 0.2 else int(largest ** rng.random())


@pytest.mark.parametrize("name", [*ASCEND, "cpu"])
def test_random_gradient_plans_keep_the_invariants_and_load_cores_evenly(name):
    rng, modes = random.Random(name), set()
    for _ in range(PLANS):
        target = kit.Target.named(name, rng.choice([None, None, 40, rng.randint(1, 72)]))
        tail = rng.choice([1, 1, 8 * rng.randint(1, 70), some_size(rng, 1e5)])
        sizes = some_size(rng, 1e3), some_size(rng, 3e6), some_size(rng, 100)
        layout = Layout(*sizes, tail, max(some_size(rng, 3e6), 1))
        plan = plan_gradient(layout, target, rng.choice([4, 4, 8]))
        *_, stage = stages = gradient_stages(layout, plan)
        assert [fault for each in stages for fault in each.violations(target)] == [], layout
        assert (plan.heads if plan.mode == LINE else plan.lines).shares.cores == 0
        if plan.mode != LINE:  # each target is in exactly one slice, and no slice is empty
            slices, length = plan.heads.slices, plan.heads.slice_length
            assert (slices - 1) * length < layout.targets <= slices * length
        if tail and layout.indices >= 100 * target.cores:
            assert (
                max(end - first for first, end in stage.runs()) <= 1.1 * stage.units / target.cores
            ), layout
        modes.add(plan.mode)
    assert len(modes) == (2 if name == "cpu" else 3)


@pytest.mark.parametrize("name", ASCEND)
def test_random_routing_plans_keep_the_invariants(name):
    rng, target = random.Random(name), kit.Target.named(name)
    for _ in range(PLANS // 10):
        tokens, drops = some_size(rng, 1e5), rng.random() < 0.3
        arguments = {
            "x": kit.TensorType(
                np.dtype(rng.choice(["float16", "float32"])), (tokens, some_size(rng, 1e6))
            ),
            "expert_idx": kit.TensorType(np.dtype("int32"), (tokens, rng.randint(0, 9))),
            "expert_num": max(some_size(rng, 10240), 1),
            "quant_mode": rng.choice([-1, 1]),
            "drop_pad_mode": int(drops and tokens > 0),
            "expert_capacity": 1,
        }
        plan, stages = plan_for(ops.moe_init_routing, target, arguments)  # raises at a violation
        assert len(stages) == 4 + arguments["drop_pad_mode"] and plan.workspace_bytes > 0


@pytest.mark.parametrize(
    ("index", "gradient", "dim"),
    [
        ((3721,), (1, 504), 0),  # the last task of the small cores
        ((1,), (24057,), 0),  # over the budget once rounded
        ((1001755,), (465,), 0),  # one head, which must be split
        ((3,), (2, 0), 0),
        ((1,), (1, 1), -1),
        ((3, 500, 2), (3, 70000, 2), 1),  # slices of strided heads
        ((50,), (4, 30001), 0),  # rows in pieces
        ((900, 5), (900, 7), 1),  # several heads in a task
    ],
)
def test_hard_shapes_have_plans_and_run_on_the_cpu(index, gradient, dim):
    rng = np.random.default_rng(0)
    example = {
        "grad_out": rng.standard_normal(gradient, np.float32),
        "index": rng.integers(0, gradient[dim % len(index)], index, np.int32),
        "count": rng.integers(1, 9, gradient[: len(index)]).astype(np.float32),
        "dim": dim,
    }
    compare(ops.scatter_mean_grad, example)
    for target in (kit.Target.named("ascend910b", 40), kit.Target.named()):
        assert "mode" in plan_for(ops.scatter_mean_grad, target, example)[1][-1].name


def test_the_tile_command():
    command = "tile scatter_mean_grad grad_out=465 index=1001755 count=465 dim=0".split()
    command += ["--target", "ascend910b", "--cores", "40"]
    (stage,) = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["stages"]
    assert {core["units"] for core in stage["cores"]} == {25043, 25044}
    assert stage["cores"][0]["tasks"] == [[2048, 12], [468, 1]]
    assert "12 of 2,048 + 1 of 468" in CliRunner().invoke(app, command).stdout
    for wrong, message in (("index=3y", "cannot read"), ("dim=2", "dim must be")):
        result = CliRunner().invoke(app, [*command, wrong])
        assert result.exit_code == 1 and message in result.stderr
