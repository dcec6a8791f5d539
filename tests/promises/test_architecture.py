"""docs/architecture.md shows the tree, the passes and the listings as they are."""

import re
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli.commands import invoke
from serving.models import parse

import anyshape
from anyshape.backends.selection import backend_for
from anyshape.compiler import Options, graph_passes

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def first_cells(header):
    rows = PAGE.partition(f"\n| {header} |")[2].partition("\n\n")[0].splitlines()[2:]
    return [row.split("|")[1].strip() for row in rows]


def test_the_layout_is_the_tree_in_the_order_of_imports():
    listed = [name for cell in first_cells("Part") for name in re.findall(r"`(\w+)", cell)]
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = reversed(contracts["contracts"][0]["layers"])
    parts = (name.partition(".")[0] for layer in layers for name in layer.split(" | "))
    assert listed == list(dict.fromkeys(parts))
    found = {path.stem for path in Path(anyshape.__file__).parent.iterdir()}
    assert set(listed) == found - {"__init__", "__pycache__", "py"}


def test_the_passes_are_in_their_order():
    listed = [cell.strip("`") for cell in first_cells("Pass")]
    targets = [backend_for(name).target for name in ("cpu", "cuda:sm_90")]
    orders = [list(graph_passes(target, Options(precision="half"))) for target in targets]
    assert set(listed) == set().union(*orders)
    assert all([name for name in listed if name in order] == order for order in orders)


def without_numbering(line):
    """Of values, cells and axes, and without comments."""
    return re.sub(r"(%|\bc|\bi)\d+", r"\1", line.partition("#")[0].strip())


@pytest.mark.parametrize("stage", ["imported", "pack-weights", "kernels", "host"])
def test_each_listing_is_an_excerpt_of_the_real_one(stage, tmp_path):
    model = parse(re.search(r"```onnx\n(.*?)```", PAGE, re.DOTALL)[1])
    for name, shape in {"w": (64, 64), "bias": 64}.items():
        weight = np.random.default_rng(0).random(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path := tmp_path / "example.onnx")
    listing = invoke(["explain", str(path), "--target", "cpu:haswell", "--ir", stage]).stdout
    remaining = map(without_numbering, listing.splitlines())
    shown = re.search(rf"```\n# --ir {stage}\n(.*?)```", PAGE, re.DOTALL)[1]
    for line in map(without_numbering, shown.splitlines()):
        assert line in ("", "...") or line in remaining
