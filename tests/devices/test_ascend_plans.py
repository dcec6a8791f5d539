"""The exported kernels do what `anyshape tile` prints: the same cores, tasks and blocks."""

import itertools
import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from devices import models
from devices.ascend import Interpreted, exported
from devices.checks import assert_close
from typer.testing import CliRunner

from anyshape import ops
from anyshape.cli import app

pytestmark = pytest.mark.usefixtures("triton")


def printed(operator, target, inputs, **attributes):
    shapes = [f"{name}={'x'.join(map(str, x.shape))}:{x.dtype}" for name, x in inputs.items()]
    given = [f"{name}={json.dumps(x)}" for name, x in attributes.items()]
    done = CliRunner().invoke(
        app, ["tile", operator, *shapes, *given, "--target", target, "--json"]
    )
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def call_as_printed(model, plan, inputs):
    """Returns the results, and for each stage its cores: their units, tasks and accesses."""
    results = model(**{name: torch.from_numpy(x) for name, x in inputs.items()}).values()
    assert sum(model.allocated) - sum(y.nbytes for y in results) == plan["workspace_bytes"]
    stages = []
    for stage, programs in zip(plan["stages"], model.launches, strict=True):
        edges = itertools.pairwise(np.cumsum([0, *(core["units"] for core in stage["cores"])]))
        tasks = [Counter(dict(core["tasks"])) for core in stage["cores"]]
        stages.append(
            (stage, [*zip(itertools.starmap(np.arange, edges), tasks, programs, strict=True)])
        )
    return [y.numpy() for y in results], stages


def touched(accesses, buffer):
    """Each element of `buffer`, as often as it is accessed."""
    own = [access.elements for access in accesses if access.buffer == buffer]
    return np.sort(np.concatenate([np.empty(0, int), *own]))


def rows(numbers, length):
    return (numbers[:, None] * length + np.arange(length)).ravel()


def assert_blocks(stage, cores, buffers):
    """`buffers` has the number and the element's bytes of each. Scalars take no buffer."""
    used = {}
    for name, (buffer, width) in buffers.items():
        lanes = max((x.lanes for _, _, own in cores for x in own if x.buffer == buffer), default=1)
        if lanes > 1:
            used[name] = lanes * width
    assert used == stage["buffers"], stage["name"]


GRADIENT, INDEX, COUNT, RESULT = range(4)
# The stage, and the ranges of before, length, after, tail and targets that lead to it.
GRADIENT_CASES = {
    "several heads in a task": ("small mode, by heads", (700, 3000), (2, 90), 1, 1, (1, 300)),
    "streamed heads": ("small mode, by heads", "cores", (2049, 3000), 1, 1, (1, 4096)),
    "split heads": ("small mode, by indices", (1, 3), (40000, 70000), 1, 1, (1, 4096)),
    "strided heads": ("small mode, by indices", (1, 2), (2, 900), (2, 5), 1, (1, 512)),
    "few indices": ("small mode, by indices", 1, (1, 30), 1, 1, (1, 9)),
    "whole slices": ("large mode, by slices", 16, (2, 3000), 1, 1, "slices"),
    "split slices": ("large mode, by indices", (1, 2), (1, 5000), 1, 1, (4097, 20000)),
    "strided slices": ("large mode, by indices", (1, 2), (1, 400), (2, 3), 1, (513, 1500)),
    "batched rows": ("line mode, by lines", (1, 3), (1, 150), (1, 3), (8, 511, 8), (1, 9)),
    "wide segments": ("line mode, by lines", (1, 3), (1, 150), 1, (64, 511, 64), (1, 9)),
    "streamed rows": ("line mode, by lines", (1, 2), (1, 30), (1, 2), (2, 5000), (1, 9)),
}


@pytest.fixture(
    scope="module",
    params=[("ascend910b", "float", "int32"), ("ascend950", "float16", "int64")],
    ids=lambda p: p[0],
)
def gradient_model(request, tmp_path_factory):
    target, real, integer = request.param
    dtypes = np.dtype(real.replace("float16", "half").replace("float", "single")), np.dtype(integer)
    model, feed = (
        models.scatter_mean_gradient(real, integer),
        models.gradient_feed(2, 3, 2, 2, 4, *dtypes),
    )
    return (
        Interpreted(exported(tmp_path_factory.mktemp("out"), model, feed, target)),
        target,
        dtypes,
    )


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_the_gradient_follows_its_plan(gradient_model, case):
    model, target, dtypes = gradient_model
    (name, *ranges), rng = GRADIENT_CASES[case], random.Random(case + target)
    count = 64 if target == "ascend950" else 48
    named = {"cores": count, "slices": count // 16 * 4096 - rng.randrange(4096)}
    sizes = [
        rng.randrange(x[0], x[1] + 1, *x[2:]) if type(x) is tuple else named.get(x, x)
        for x in ranges
    ]
    _, length, after, tail, targets = sizes
    inputs = models.gradient_feed(*sizes, *dtypes)
    inputs["grad_out"][:, 0] = -0.0
    plan = printed("scatter_mean_grad", target, inputs, dim=1)
    (result,), stages = call_as_printed(model, plan, inputs)
    expected = ops.scatter_mean_grad.definition.reference(**inputs, dim=1)
    assert result.tobytes() == expected.tobytes(), sizes
    assert [stage["name"] for stage, _ in stages] == ["clear, by results"] * ("large" in name) + [
        name
    ]

    for stage, cores in stages:
        unit = stage["name"].rpartition(" ")[2]
        unit_indices = length if unit in ("heads", "slices") else 1
        slices = stage["units"] * unit_indices // inputs["index"].size
        for units, tasks, accesses in cores:
            if unit in ("results", "lines"):
                written = rows(units, tail)
            else:
                group, position = divmod(rows(units, unit_indices), length)
                a, b = divmod(group // slices, after)
                written = (a * length + position) * after + b
            assert np.array_equal(touched(accesses, RESULT), np.sort(written)), sizes
            # A task loads its gradients once if it has whole heads, and else its indices.
            per_task = {"heads": GRADIENT, "slices": GRADIENT, "results": RESULT}.get(unit, INDEX)
            lengths = [len(set(x.elements)) for x in accesses if x.buffer == per_task]
            per_unit = math.ceil(targets / slices) if per_task == GRADIENT else 1
            assert Counter(math.ceil(n / per_unit) for n in lengths) == tasks, sizes
        buffers = {"gradients": GRADIENT, "counts": COUNT, "results": RESULT}
        widths = {label: (buffer, 4) for label, buffer in buffers.items()}  # in float32
        assert_blocks(stage, cores, widths | {"indices": (INDEX, dtypes[1].itemsize)})


@pytest.mark.parametrize(
    "sizes", [(3, 9, 1, 1, 5), (1, 9, 2, 1, 600), (1, 9, 1, 8, 5), (1, 9, 1, 3, 5)]
)
def test_each_mode_reports_a_bad_index(gradient_model, sizes):
    model, _, dtypes = gradient_model
    inputs = {k: torch.from_numpy(x) for k, x in models.gradient_feed(*sizes, *dtypes).items()}
    for bad in (-1, sizes[-1], np.iinfo(dtypes[1]).min):
        inputs["index"][-1, -1] = bad
        with pytest.raises(
            ValueError, match=f"index {bad} is out of range for {sizes[-1]} targets"
        ):
            model(**inputs)


@pytest.mark.parametrize(
    "sizes", [(0, 3, 1, 1, 2), (2, 0, 1, 1, 0), (2, 3, 0, 1, 2), (1, 3, 1, 0, 2)]
)
def test_an_empty_gradient_launches_nothing(gradient_model, sizes):
    model, target, dtypes = gradient_model
    inputs = models.gradient_feed(*sizes, *dtypes)
    (result,), stages = call_as_printed(
        model, printed("scatter_mean_grad", target, inputs, dim=1), inputs
    )
    assert (result.shape, stages) == (sizes[:4], [])


PADDED = {"drop_pad_mode": 1, "expert_capacity": 5, "expert_tokens_num_type": 1}
ROUTINGS = {  # attributes, and the rank of the scale
    "copy": (
        {"quant_mode": -1, "row_idx_type": 1, "active_expert_range": [3, 30], "active_num": 50},
        1,
    ),
    "dynamic": ({"quant_mode": 1, "expert_tokens_num_type": 2, "expert_num": 300}, 2),
    "padded": ({"quant_mode": 1, **PADDED}, 0),
}


@pytest.mark.parametrize("case", ROUTINGS)
def test_routing_follows_its_plan(tmp_path, case):
    (attributes, rank), rng, model = ROUTINGS[case], np.random.default_rng(len(case)), None
    attributes = {"expert_num": 40, "expert_tokens_num_flag": 1} | attributes
    experts, definition = attributes["expert_num"], ops.moe_init_routing.definition
    for most_tokens, width, widest, scales in (
        (100, 3, 300, 1), (8, 2, 5000, experts), (8, 1, 5000, 1), (8, 0, 4, 1)
    ):  # fmt: skip
        tokens, hidden = (int(rng.integers(n * 9 // 10, n + 1)) for n in (most_tokens, widest))
        inputs = {
            "x": rng.standard_normal((tokens, hidden)).astype(np.float16),
            "expert_idx": rng.integers(-2, experts + 2, (tokens, width), np.int32),
        }
        if rank:
            inputs["scale"] = rng.random(tokens if rank == 1 else (scales, hidden), np.float32)
        model = model or Interpreted(
            exported(tmp_path, models.routing_with(rank, **attributes), inputs)
        )
        plan = printed("moe_init_routing", "ascend910b", inputs, **attributes)
        results, stages = call_as_printed(model, plan, inputs)
        defaults = {each.name: each.default for each in definition.attributes}
        expected = definition.reference(
            *inputs.values(), *[None] * (4 - len(inputs)), **defaults | attributes
        )
        for pair in zip(results, expected, strict=True):
            assert_close(*pair, tolerance=0)
        for stage, cores in stages:
            assert_routing_stage(stage, cores, inputs, results, attributes)


def assert_routing_stage(stage, cores, inputs, results, attributes):
    x, ids, *scale, expanded, _, _, _, ranks, table, totals, firsts = range(len(inputs) + 8)
    (tokens, hidden), count = inputs["x"].shape, inputs["expert_idx"].size
    step, row = stage["name"].partition(",")[0], {"row": (expanded, results[0].itemsize)}
    for units, tasks, accesses in cores:
        stores = [access for access in accesses if access.verb == "store"]
        if step == "count":
            assert np.array_equal(touched(stores, ranks), rows(units, 32)[: count - 32 * units[0]])
        elif step == "sum chunks":
            assert np.array_equal(touched(stores, table), rows(units, math.ceil(count / 32)))
            assert np.array_equal(touched(stores, totals), units)
        elif step == "sum experts":
            assert np.array_equal(touched(stores, firsts), units)
            assert Counter(len(own.elements) for own in stores if own.buffer == firsts) == tasks
        elif step == "copy":
            read = touched(accesses, x)
            assert np.array_equal(np.unique(read), rows(units, hidden))
            assert attributes["quant_mode"] == 1 or len(read) == len(units) * hidden
            if not attributes.get("row_idx_type"):
                own = rows(units, count // tokens)
                assert np.array_equal(touched(stores, expanded + 1), own)
                places = results[1][own]
                spare = [] if "drop_pad_mode" in attributes else own[own >= (results[1] >= 0).sum()]
                written = np.sort([*places[places >= 0], *spare]).astype(int)
                assert np.array_equal(touched(stores, expanded), rows(written, hidden))
        else:
            empty = np.setdiff1d(rows(units, attributes["expert_capacity"]), results[1])
            assert np.array_equal(touched(stores, expanded), rows(empty, hidden))
    blocks = {
        "count": {"ids": (ids, 4), "ranks": (ranks, 4), "counts": (table, 4)},
        "sum chunks": {"counts": (table, 4)},
        "sum experts": {"totals": (totals, 4)},
        "copy": {"token": (x, 2), **row, **({"scales": (scale[0], 4)} if scale else {})},
        "pad": row,
    }
    if count:
        assert_blocks(stage, cores, blocks[step])


def test_the_folder_registers_routing_as_a_torch_operator(tmp_path):
    attributes = {"expert_num": 6, "quant_mode": -1, "active_expert_range": [1, 5]}
    x, ids = torch.randn(5, 7).half(), torch.randint(0, 6, (5, 2), dtype=torch.int32)
    feed = {"x": x.numpy(), "expert_idx": ids.numpy()}
    Interpreted(exported(tmp_path, models.routing_with(0, **attributes), feed)).register_operators(
        "exported"
    )
    operator = torch.ops.exported.moe_init_routing
    for given in ((x, ids, None, None, -1), (x[:3, :4], ids[:3, :1], None, None, 2)):
        expected = ops.moe_init_routing(*given, **attributes)
        torch.testing.assert_close(operator(*given, **attributes), expected, rtol=0, atol=0)
    for given, changed in (
        ((x.float(), ids), {}),
        ((x, ids), {"expert_num": 7}),
        ((x, ids, x[:, 0].float()), {}),
    ):
        with pytest.raises(ValueError, match=r"exported only for .*float16.*'expert_num': 6"):
            operator(*given, **attributes | changed)
    with pytest.raises(ValueError, match="must have a row for each token"):
        operator(x, ids[:2], **attributes)
