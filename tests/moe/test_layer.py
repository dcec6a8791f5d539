"""The layer against transformers' Mixtral block."""

import copy
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import one_hot, silu
from torch.testing import assert_close
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import anyshape
from anyshape import InputError, ModelError
from anyshape.errors import UnsupportedError
from anyshape.moe import MoELayer, program
from anyshape.pytorch.dynamo_backend import backend


def mixtral(hidden=40, width=72, experts=8, top_k=2, **options):
    torch.manual_seed(0)
    config = MixtralConfig(
        hidden_size=hidden,
        intermediate_size=width,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        experts_implementation="eager",
        **options,
    )
    block = MixtralSparseMoeBlock(config).requires_grad_(False)
    for parameter in block.parameters():
        parameter.normal_(std=0.15)
    return block


def qwen(family, renormalises):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        hidden_size=24,
        moe_intermediate_size=20,
        shared_expert_intermediate_size=36,
        num_experts=6,
        num_experts_per_tok=2,
        norm_topk_prob=renormalises,
    )
    code = sys.modules[getattr(transformers, f"{family}Model").__module__]
    block = getattr(code, f"{family}SparseMoeBlock")(config).requires_grad_(False)
    for parameter in block.parameters():
        parameter.normal_(std=0.15)
    return block


@pytest.mark.parametrize("sizes", [(40, 72, 8, 2), (17, 5, 33, 5), (8, 1, 1, 1)], ids=str)
def test_matches_the_block(sizes):
    block = mixtral(*sizes)
    layer = MoELayer.from_block(block)
    for shape in (1, 1), (4, 8), (2, 1024), (3, 0):
        x = torch.randn(*shape, sizes[0])
        assert_close(layer(x), block(x) if x.numel() else x)
    alike = torch.randn(sizes[0]).expand(1, 300, -1)  # a view, and all for the same experts
    assert_close(layer(alike), block(alike))


def test_it_replaces_the_blocks_of_a_model():
    config = mixtral(32, num_hidden_layers=1, num_attention_heads=8, vocab_size=50).experts.config
    model, tokens = MixtralForCausalLM(config).eval(), torch.randint(50, (2, 7))
    with torch.inference_mode():
        expected = model(tokens).logits
        for decoder in model.model.layers:
            decoder.mlp = MoELayer.from_block(decoder.mlp)
        assert_close(model(tokens).logits, expected, rtol=0, atol=1e-6)


def test_bfloat16_is_at_least_as_exact_as_the_block():
    block, x = mixtral(top_k=8).bfloat16(), torch.randn(1, 50, 40).bfloat16()
    got, theirs = MoELayer.from_block(block)(x), block(x)
    exact = block.double()(x.double())
    assert got.dtype == torch.bfloat16
    assert (got - exact).norm() <= (theirs - exact).norm()


def test_ranges_of_an_older_checkpoint_add_up_to_the_block():
    block, x = mixtral(), torch.randn(1, 20, 40)
    state = {"gate.weight": block.gate.weight}
    for expert in range(8):
        w1, w3 = block.experts.gate_up_proj[expert].chunk(2)
        own = {"w1": w1, "w2": block.experts.down_proj[expert], "w3": w3}
        state.update((f"experts.{expert}.{name}.weight", w) for name, w in own.items())
    low = MoELayer.from_state_dict(state, 2, active_expert_range=(0, 3))
    high = torch.nn.ModuleDict({"moe": MoELayer(40, 72, 8, 2, active_expert_range=(3, 8))})
    high.load_state_dict({f"moe.{name}": w for name, w in state.items()})
    assert len(state) == 25 and len(high.moe.experts.down_proj) == 5
    assert_close(low(x) + high.moe(x), block(x))
    del state["experts.1.w3.weight"]
    with pytest.raises(ModelError, match="Missing key"):
        MoELayer.from_state_dict(state, 2)


COUNTED_CHANGES = [
    lambda module: None,
    lambda module: module.experts.down_proj[1, 3, 5].add_(1),
    lambda module: setattr(module.gate.weight, "data", module.gate.weight.flip(0)),
    lambda module: setattr(module.gate, "weight", nn.Parameter(-module.gate.weight, False)),
    lambda module: setattr(module.experts.down_proj, "data", module.experts.down_proj.mT),
]


@pytest.fixture
def programs(monkeypatch):
    found, compile_module = [], program.compile_module

    def keeping_programs(*arguments):
        stages = {}
        image = compile_module(*arguments, observer=stages.__setitem__)
        found.append(stages["host"])
        return image

    monkeypatch.setattr(program, "compile_module", keeping_programs)
    program.compile_live.cache_clear()
    return found


def test_live_weights_are_always_current_and_never_copied(programs):
    block, x = mixtral(width=40, experts=2), torch.randn(1, 9, 40)
    layer = MoELayer.from_block(block)
    uncounted = [
        lambda module: module.experts.gate_up_proj.data[1].mul_(2),
        lambda module: module.experts.down_proj.numpy()[:, 5].fill(0),
    ]
    for change in uncounted + COUNTED_CHANGES:
        change(block), change(layer)
        assert_close(layer(x), block(x))
    with torch.inference_mode():
        assert_close(copy.deepcopy(layer)(x), block(x))
    (only,) = programs
    assert sum(only.layout.persistent.values()) < 64 and not only.layout.constants


def test_frozen_weights_are_packed_again_when_torch_counts_a_change(programs):
    block, x = mixtral(width=40, experts=2), torch.randn(1, 9, 40)
    layer = MoELayer.from_block(block, frozen=True)
    for count, change in enumerate(COUNTED_CHANGES, 1):
        change(block), change(layer)
        assert_close(layer(x), block(x))
        assert_close(layer(x[:, :2]), block(x[:, :2]))
        assert len(programs) == count
    assert not programs[0].layout.constants  # main reads only what init has packed
    for module in block, layer:
        module.experts.gate_up_proj.data[1].mul_(2)
    layer.refresh()
    assert_close(layer(x), block(x))
    assert_close(copy.deepcopy(layer)(x), block(x))


@pytest.mark.parametrize("family, renormalises", [("Qwen2Moe", False), ("Qwen3Moe", True)])
def test_matches_qwens_blocks(family, renormalises):
    block, x = qwen(family, renormalises), torch.randn(2, 11, 24)
    assert_close(MoELayer.from_block(block)(x), block(x))
    parts = [MoELayer.from_block(block, active_expert_range=span) for span in [(0, 2), (2, 6)]]
    assert_close(parts[0](x) + parts[1](x), block(x))


class Home(nn.Module):
    """A block whose attributes do not tell what it computes."""

    def __init__(self, scores=lambda y: y.softmax(-1), gated=lambda g, u: silu(g) * u, most=None):
        super().__init__()
        given = mixtral()
        self.gate, self.experts, self.top_k = nn.Linear(40, 8, bias=False), nn.Module(), 2
        self.experts.gate_up_proj, self.experts.down_proj = given.experts.parameters()
        self.scores, self.gated, self.most = scores, gated, most

    def forward(self, x):
        shares, chosen = self.scores(self.gate(x)).topk(2)
        if self.most:
            earlier = one_hot(chosen, 8).sum(2).cumsum(1).gather(2, chosen)
            shares = shares * (earlier <= self.most)
        both = torch.einsum("bnh,bnkfh->bnkf", x, self.experts.gate_up_proj[chosen])
        hidden = self.gated(*both.chunk(2, -1)) * shares[..., None]
        return torch.einsum("bnkf,bnkhf->bnh", hidden, self.experts.down_proj[chosen])


def test_a_block_is_judged_by_what_it_computes():
    block, x = Home().requires_grad_(False), torch.randn(1, 9, 40)
    assert_close(MoELayer.from_block(block)(x), block(x))
    assert block.training
    others = [
        Home(scores=torch.sigmoid),
        Home(scores=lambda y: 1.01 * y.softmax(-1)),
        Home(gated=lambda gate, up: silu(up) * gate),
        Home(gated=lambda gate, up: silu(gate.clamp(max=50)) * up),
        Home(most=32),
    ]
    for other in others:
        other.experts.down_proj.zero_()  # which hides every difference, until weights are loaded
        with pytest.raises(UnsupportedError, match="computes something else"):
            MoELayer.from_block(other)
    block.gate.bias = nn.Parameter(torch.zeros(8))
    with pytest.raises(UnsupportedError, match=r"differs .* in gate\.bias"):
        MoELayer.from_block(block)
    with pytest.raises(ModelError, match="pass norm_topk_prob"):
        MoELayer.from_state_dict(qwen("Qwen2Moe", False).state_dict(), 2)


@pytest.mark.parametrize("way", ["compile", "export", "export and compile"])
def test_it_is_traced_as_one_operator(way):
    block, first = qwen("Qwen2Moe", False), nn.Linear(24, 24)
    model, x = nn.Sequential(first, MoELayer.from_block(block)), torch.randn(2, 5, 24)
    if way == "compile":
        traced = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    else:
        exported = torch.export.export(model, (x,), dynamic_shapes=[{1: torch.export.Dim.AUTO}])
        traced = exported.module() if way == "export" else anyshape.compile(exported)
    with torch.no_grad():
        for given in x, torch.randn(2, 70, 24):
            assert_close(traced(given), block(first(given)))
    if way == "export":
        ours, theirs = (
            torch.autograd.grad(y.sum(), first.bias) for y in (traced(x), block(first(x)))
        )
        assert_close(ours, theirs)


def test_what_it_cannot_do_is_refused():
    layer, x = MoELayer.from_block(mixtral()), torch.randn(3, 40)
    with pytest.raises(UnsupportedError, match="no gradients at the precision 'int8'"):
        MoELayer(40, 8, 4, 2, precision="int8")(x.clone().requires_grad_())
    with pytest.raises(InputError, match="last axis must be 40"):
        layer(x.T)
    with pytest.raises(InputError, match="float64"):
        layer(x.double())
    with pytest.raises(UnsupportedError, match="float64"):
        copy.deepcopy(layer).double()(x)
    with torch.inference_mode(), pytest.raises(UnsupportedError, match="inference_mode"):
        copy.deepcopy(MoELayer(40, 8, 4, 2, frozen=True))(x)
    with pytest.raises(UnsupportedError, match="all its memory"):
        (freed := copy.deepcopy(layer)).gate.weight.untyped_storage().resize_(0)
        freed(x)
    with pytest.raises(UnsupportedError, match="SiLU"):
        MoELayer.from_block(mixtral(hidden_act="gelu"))
    with pytest.raises(ModelError, match="active_expert_range"):
        MoELayer(4, 4, 8, 2, active_expert_range=(4, 9))
    with pytest.raises(ModelError, match="top_k"):
        MoELayer(4, 4, 8, 9)
