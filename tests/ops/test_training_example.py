"""A short form of examples/train_points.py, which itself exits if the two losses part."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import anyshape

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_points.py"


@pytest.mark.filterwarnings("error:anyshape leaves")
def test_it_learns_on_one_compilation_of_each_graph(monkeypatch, capsys):
    compiled, accelerate = [], anyshape.accelerate
    monkeypatch.setattr(anyshape, "accelerate", lambda module: compiled.append(accelerate(module)))
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--steps", "60", "--points", "200"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = list(map(float, re.findall(r"anyshape ([\d.]+)", capsys.readouterr().out)))
    assert losses[-1] < 0.8 * losses[0]
    graphs = [graph() for graph in compiled[0].forward.compiler.graphs]
    for graph, name in zip(graphs, ("scatter_mean", "scatter_mean_grad"), strict=True):
        (model,), operator = graph.models, getattr(torch.ops.anyshape, name).default
        assert (model.stats.compilations, model.stats.fallbacks) == (1, [])
        assert graph._module.graph.find_nodes(op="call_function", target=operator)
