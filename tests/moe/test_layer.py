"""The layer against transformers' Mixtral block."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from anyshape import InputError, ModelError
from anyshape.errors import UnsupportedError
from anyshape.moe import MoELayer, program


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


def test_weights_are_packed_once_and_never_stale(monkeypatch):
    programs, compile_module = [], program.compile_module

    def keeping_programs(*arguments):
        stages = {}
        image = compile_module(*arguments, observer=stages.__setitem__)
        programs.append(stages["host"])
        return image

    monkeypatch.setattr(program, "compile_module", keeping_programs)
    block, x = mixtral(experts=2), torch.randn(1, 9, 40)
    layer = MoELayer.from_block(block)
    changes = [
        lambda module: None,
        lambda module: module.experts.down_proj[1, 3, 5].add_(1),
        lambda module: module.experts.gate_up_proj.data[1].mul_(2),  # torch does not count this
        lambda module: module.experts.down_proj.data[0, 7, 11].add_(1),
        lambda module: setattr(module.gate.weight, "data", module.gate.weight.flip(0)),
    ]
    for count, change in enumerate(changes, 1):
        change(block), change(layer)
        assert_close(layer(x), block(x))
        assert_close(layer(x[:, :2]), block(x[:, :2]))
        assert len(programs) == count
    assert not programs[0].layout.constants  # main reads only what init has packed
    assert_close(copy.deepcopy(layer)(x), block(x))


def test_what_it_cannot_do_is_refused():
    layer, x = MoELayer.from_block(mixtral()), torch.randn(3, 40)
    with pytest.raises(UnsupportedError, match="no backward pass"):
        layer(x.clone().requires_grad_())
    with pytest.raises(UnsupportedError, match="no backward pass"):
        copy.deepcopy(layer).requires_grad_()(x)
    with pytest.raises(InputError, match="last axis must be 40"):
        layer(x.T)
    with pytest.raises(InputError, match="float64"):
        layer(x.double())
    with pytest.raises(UnsupportedError, match="float64"):
        copy.deepcopy(layer).double()(x)
    with torch.inference_mode(), pytest.raises(UnsupportedError, match="inference_mode"):
        copy.deepcopy(layer)(x)
    with pytest.raises(UnsupportedError, match="SiLU"):
        MoELayer.from_block(mixtral(hidden_act="gelu"))
    with pytest.raises(ModelError, match="active_expert_range"):
        MoELayer(4, 4, 8, 2, active_expert_range=(4, 9))
    with pytest.raises(ModelError, match="top_k"):
        MoELayer(4, 4, 8, 9)
