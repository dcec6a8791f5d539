"""Real architectures with tiny configurations, called as their users call them."""

import pytest
import torch
import transformers as hf
from torch_modules import assert_same, check

import anyshape

SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}


def text(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}


def test_bert_from_a_batch_of_one():
    module = hf.BertModel(hf.BertConfig(vocab_size=50, max_position_embeddings=40, **SMALL)).eval()
    model = check(module, text(1, 7), text(3, 40), text(2, 2))
    assert_same(model(call := text(1, 1)), module(**call))  # transformers branches on this length
    assert type(model(text(2, 5))) is type(module(**text(2, 5)))
    assert "input_ids_1 <= 40" in model.constraints
    with pytest.raises(anyshape.InputError, match=r"int64\[1, 41\].*modeling_bert"):
        model(text(1, 41))


def test_resnet_down_to_one_pixel():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    shapes = (2, 3, 32, 32), (1, 3, 17, 40), (3, 3, 8, 5)
    check(hf.ResNetForImageClassification(config).eval(), *((torch.randn(s),) for s in shapes))


@torch.no_grad()
def test_decoding_with_a_cache():
    config = hf.LlamaConfig(vocab_size=50, num_key_value_heads=1, **SMALL)
    module, ids = hf.LlamaForCausalLM(config).eval(), torch.randint(50, (2, 9))
    model = anyshape.compile(module, {"input_ids": ids[:, :4]})
    cache = model(ids[:, :5]).past_key_values
    for step in range(5, 9):
        result = model(ids[:, step : step + 1], cache=cache)
        assert result.past_key_values is cache and cache.get_seq_length() == step + 1
        assert_same(result.logits[:, -1], module(ids[:, : step + 1]).logits[:, -1])
    assert model.stats.compilations == 2  # without a cache, and with one


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_the_fused_encoder_layer_of_torch_is_native(options):
    def call(batch, length):
        padding = ~text(batch, length)["attention_mask"].bool()
        return {"src": torch.randn(batch, length, 16), "src_key_padding_mask": padding}

    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options).eval()
    check(layer, call(3, 5), call(2, 9))
