"""No pass changes the results of the fuzzer's graphs, and one that does is named."""

import pytest

from anyshape import compiler
from anyshape.passes.rewrite import rewrite
from anyshape.primitives.pointwise import Elementwise
from fuzz import oracle
from fuzz.cases import case_of, generate
from fuzz.passes import first_wrong_pass


def verdicts(seeds, target="cpu", families=()):
    for seed in seeds:
        case = case_of(*generate(seed, families)[:2])
        try:
            expected = oracle.answers(case.model, case.feeds)
        except oracle.RefusedError:
            continue
        yield seed, first_wrong_pass(case, expected, target)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("families", [(), ("fast_paths", "models", "attention")])
def test_no_pass_changes_a_result(target, families):
    found = dict(verdicts(range(200, 230), target, families))
    assert len(found) >= 28
    assert {seed: fault for seed, fault in found.items() if fault} == {}


@pytest.mark.parametrize("name", ["simplify", "sink-views", "pack-weights"])
def test_a_faulty_pass_is_named(name, monkeypatch):
    def subtracting(b, node, operands):
        return b.emit(Elementwise("sub"), *operands) if node.op == Elementwise("add") else None

    def with_fault(*arguments, original=compiler.graph_passes):
        table = original(*arguments)
        return table | {name: lambda graph: rewrite(table[name](graph), lambda _: subtracting)}

    monkeypatch.setattr(compiler, "graph_passes", with_fault)
    faults = [fault for _, fault in verdicts(range(12)) if fault]
    assert faults and all(fault.startswith(f"after the stage '{name}'") for fault in faults)
