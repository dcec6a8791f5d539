"""transformers' own `generate` on accelerated models, against the same models in eager mode."""

import argparse
import copy
import gc
import io
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as T

import anyshape
from anyshape.pytorch.pretrained import forward, library

pytestmark = pytest.mark.filterwarnings("error:anyshape")

WORDS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = WORDS | {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2,
}  # fmt: skip
BART = WORDS | {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "init_std": 0.3,
    "decoder_start_token_id": 1,
}  # fmt: skip
MODELS = {
    "llama": lambda: T.LlamaForCausalLM(T.LlamaConfig(**LLAMA)),
    "gpt2": lambda: T.GPT2LMHeadModel(
        T.GPT2Config(**WORDS, n_embd=32, n_layer=2, n_head=2, initializer_range=0.3)
    ),
    "qwen3_moe": lambda: T.Qwen3MoeForCausalLM(
        T.Qwen3MoeConfig(
            **LLAMA | {"num_hidden_layers": 1},
            num_experts=6,
            num_experts_per_tok=2,
            moe_intermediate_size=48,
        )
    ),
    "sliding": lambda: T.Qwen2ForCausalLM(
        T.Qwen2Config(**LLAMA, use_sliding_window=True, sliding_window=5, max_window_layers=1)
    ),
    "t5": lambda: T.T5ForConditionalGeneration(
        T.T5Config(
            **WORDS, d_model=32, d_kv=16, d_ff=48, num_layers=2, num_heads=2,
            decoder_start_token_id=0, initializer_factor=2.0,
        )
    ),
    "bart": lambda: T.BartForConditionalGeneration(T.BartConfig(**BART)),
    "whisper": lambda: T.WhisperForConditionalGeneration(
        T.WhisperConfig(**BART, num_mel_bins=8, max_source_positions=20, begin_suppress_tokens=None)
    ),
}  # fmt: skip


def made(name):
    torch.manual_seed(0)
    return MODELS[name]().eval()


def pair(name="llama", **options):
    eager = made(name)
    return eager, anyshape.accelerate(copy.deepcopy(eager), **options)


def prompts(model, lengths):
    random = torch.Generator().manual_seed(sum(lengths))
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 8, 40, generator=random)}
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask if model.config.is_encoder_decoder else mask.flip(1)).long()
    return {
        "input_ids": torch.randint(3, 96, mask.shape, generator=random) * mask,
        "attention_mask": mask,
    }


def written(model, feed, count=9, **options):
    torch.manual_seed(1)
    return model.generate(**feed, min_new_tokens=count, max_new_tokens=count, **options)


def replays(model):
    return [each for some in model.forward._compiled.library.replays.values() for each in some]


def assert_all_was_replayed(model):
    assert not model.forward._compiled.library.refusals and not model.forward.compiler.graphs
    assert not any(each.model.stats.fallbacks for each in replays(model) if each.model)


@pytest.mark.parametrize("name", MODELS)
def test_tokens_equal_eager_modes(name):
    eager, model = pair(name)
    for lengths, options in [
        ([7, 3, 5], {}),
        ([4, 9], {"do_sample": True}),
        ([6, 2], {"num_beams": 3}),
        *[([5], {}), ([1], {})] * (not eager.config.is_encoder_decoder),
    ]:
        feed = prompts(eager, lengths)
        want = written(eager, feed, **options)
        assert len(want.unique()) > 3
        assert torch.equal(written(model, feed, **options), want), (lengths, options)
    assert_all_was_replayed(model)
    # The first step of a decoder also computes cross-attention's keys.
    assert len(replays(model)) == 1 + eager.config.is_encoder_decoder


def cache_of(result):
    return next(x for x in result.values() if isinstance(x, T.Cache))


def step(model, cache, tokens):
    name = "cache" if "cache" in model.forward.__signature__.parameters else "past_key_values"
    return model.forward(input_ids=tokens, **{name: cache}, use_cache=True).logits


@pytest.fixture(scope="module")
def llama():
    return pair()


TOKENS = torch.arange(3, 90)[None]
on_llama = pytest.mark.xdist_group("llama")


@on_llama
@torch.no_grad()
def test_a_cache_grows_in_place_and_its_copies_go_their_own_ways(llama):
    eager, model = llama
    want, cache = eager(TOKENS[:, :12]).logits, T.DynamicCache()

    def check(own, start, stop):
        torch.testing.assert_close(
            step(model, own, TOKENS[:, start:stop]), want[:, start:stop], atol=1e-4, rtol=0
        )

    check(cache, 0, 6)
    first, kept = cache.layers[1].values, cache.layers[1].values.clone()
    shared, shallow = copy.deepcopy(cache), T.DynamicCache()
    shallow.layers = list(map(copy.copy, cache.layers))
    check(cache, 6, 9)
    assert cache.layers[1].values.data_ptr() == first.data_ptr() and cache.get_seq_length() == 9
    for other in (shared, shallow):
        step(model, other, TOKENS[:, 40:45])
    check(cache, 9, 10)
    longer, before = cache.layers[0].keys, cache.layers[0].keys.clone()
    cache.crop(-3)
    step(model, copy.deepcopy(cache), TOKENS[:, 50:52])
    check(cache, 7, 12)
    assert torch.equal(first, kept) and torch.equal(longer, before)

    with pytest.raises(IndexError):
        step(model, cache, torch.tensor([[96]]))
    assert cache.get_seq_length() == 12
    assert_all_was_replayed(model)


@on_llama
def test_two_threads_generate_beyond_the_first_buffer(llama):
    eager, model = llama
    feeds, barrier = [prompts(eager, lengths) for lengths in ([4], [6, 3])], threading.Barrier(2)
    written(model, feeds[0], 2)

    def write(feed):
        barrier.wait()
        return written(model, feed, 270)

    with ThreadPoolExecutor(2) as pool:
        for got, feed in zip(pool.map(write, feeds), feeds, strict=True):
            assert torch.equal(got, written(eager, feed, 270))


@on_llama
def test_a_pipeline_and_a_streamer(llama, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(96)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    texts = []
    for model in llama:
        write = T.pipeline("text-generation", model, tokenizer=tokenizer)
        streamer = T.TextStreamer(tokenizer)
        result = write("w5 w9 w70", max_new_tokens=8, do_sample=False, streamer=streamer)
        texts.append((result, capsys.readouterr().out))
    assert texts[0] == texts[1] and len(texts[0][1].split()) > 8
    assert_all_was_replayed(llama[1])


@torch.no_grad()
def test_below_full_precision_the_cache_has_16_bits_and_new_weights_are_packed():
    eager, model = pair(precision="half")
    for _ in range(2):
        cache, want = T.DynamicCache(), eager(TOKENS[:, :9]).logits
        got = torch.cat([step(model, cache, TOKENS[:, a:b]) for a, b in ((0, 8), (8, 9))], 1)
        assert 1e-5 < (got - want).norm() / want.norm() < 1e-2
        assert cache.layers[0].keys.dtype == torch.float16
        for each in (eager, model):
            each.model.layers[0].mlp.up_proj.weight.mul_(-1)
    assert len(replays(model)) == 1


def test_cross_attention_reads_16_bits():
    eager, model = pair("bart", precision="half")
    options = {"output_logits": True, "return_dict_in_generate": True}
    got, want = (written(each, prompts(eager, [6, 4]), 4, **options) for each in (model, eager))
    torch.testing.assert_close(got.logits, want.logits, atol=0.05, rtol=0)
    assert cache_of(got).cross_attention_cache.layers[0].keys.dtype == torch.float16
    assert_all_was_replayed(model)


@torch.no_grad()
@pytest.mark.parametrize(("precision", "bound"), [("full", 1e-5), ("int8", 0.06)])
def test_only_chosen_experts_are_read(precision, bound):
    config = T.MixtralConfig(**LLAMA | {"num_hidden_layers": 1}, num_local_experts=4)
    eager = T.MixtralForCausalLM(config).eval()
    block, seen = eager.model.layers[0].mlp, []
    handle = block.experts.register_forward_pre_hook(lambda _, args: seen.append(args[1]))
    want = eager(TOKENS[:, :1], use_cache=False).logits
    handle.remove()
    for expert in set(range(4)) - set(seen[0].flatten().tolist()):
        block.experts.gate_up_proj[expert] = block.experts.down_proj[expert] = torch.nan
    model = anyshape.accelerate(eager, precision=precision)
    assert (model(TOKENS[:, :1], use_cache=False).logits - want).norm() < bound * want.norm()
    assert_all_was_replayed(model)


class Scaled(torch.nn.Tanh):
    def forward(self, x):
        return super().forward(x) * self.settings.gain

    def shifted(self, x):
        return super().forward(x) + 1


@pytest.fixture(autouse=True)
def own_code():
    code = Scaled.forward.__code__
    yield
    Scaled.forward.__code__ = code


def tiny_encoder():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = T.BertModel(T.BertConfig(**WORDS, **sizes, num_hidden_layers=1, initializer_range=0.3))
    model.pooler.activation = Scaled()
    model.pooler.activation.settings = argparse.Namespace(gain=2)
    return model.eval()


def doubled(module, args, result):
    return 2 * result


CHANGES = {
    "config": lambda m, patch: m.config.update(
        {"is_decoder": True, "_attn_implementation": "eager"}
    ),
    "attribute": lambda m, patch: setattr(m.embeddings.LayerNorm, "eps", 0.5),
    "module": lambda m, patch: setattr(m.pooler, "activation", torch.nn.Sigmoid()),
    "hook": lambda m, patch: m.pooler.dense.register_forward_hook(doubled),
    "class": lambda m, patch: patch.setattr(torch.nn.Tanh, "forward", lambda _, x: x + 1),
    "function": lambda m, patch: patch.setattr(
        sys.modules[type(m).__module__], "apply_chunking_to_forward", lambda f, n, axis, x: -f(x)
    ),
    "registry": lambda m, patch: patch.setitem(
        T.AttentionInterface._global_mapping,
        "sdpa",
        lambda _, q, *rest, **more: (q.transpose(1, 2), None),
    ),
    "settings": lambda m, patch: setattr(m.pooler.activation.settings, "gain", 3),
    "code": lambda m, patch: setattr(Scaled.forward, "__code__", Scaled.shifted.__code__),
    "weight": lambda m, patch: setattr(m.pooler.dense.bias, "data", torch.ones(16)),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_no_change_meets_a_stale_trace(change, monkeypatch):
    model, x = anyshape.accelerate(tiny_encoder()), TOKENS[:, :8].view(2, 4)
    before = model(x).pooler_output
    eager, later = tiny_encoder(), tiny_encoder()
    for each in (eager, model, later):
        CHANGES[change](each, monkeypatch)
    want = eager(x).pooler_output
    assert not torch.allclose(before, want, atol=1e-4)
    for each in (anyshape.accelerate(later), model):  # one looks on the disk, and one in memory
        torch.testing.assert_close(each(x).pooler_output, want)
        assert_all_was_replayed(each)


@torch.no_grad()
def test_another_process_does_not_trace_unless_a_library_has_changed(monkeypatch):
    x, model = TOKENS[:, :8].view(2, 4), anyshape.accelerate(tiny_encoder(), frozen=True)
    want = model(x).pooler_output
    code = f"""
import sys, torch, anyshape
sys.path[:0] = {sys.path!r}
from {__name__} import MODELS, TOKENS, forward, replays, tiny_encoder
import transformers.models.detr.modeling_detr
MODELS["gpt2"]()
forward.record = None
model = anyshape.accelerate(tiny_encoder(), frozen=True)
with torch.no_grad():
    torch.save(model(TOKENS[:, :3]).pooler_output, sys.stdout.buffer)
assert [each.model.stats.origin for each in replays(model)] == ["cached"]
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert output.returncode == 0, output.stderr.decode()
    assert torch.equal(torch.load(io.BytesIO(output.stdout)), model(TOKENS[:, :3]).pooler_output)

    traces, record = [], forward.record
    monkeypatch.setattr(forward, "record", lambda *given: traces.append(1) or record(*given))
    for version, count in ((T.__version__, 0), ("99.0", 1)):
        monkeypatch.setattr(library.transformers, "__version__", version)
        assert torch.equal(anyshape.accelerate(tiny_encoder(), frozen=True)(x).pooler_output, want)
        assert len(traces) == count


@torch.no_grad()
def test_a_call_with_other_effects_has_them_once():
    model, seen = anyshape.accelerate(tiny_encoder()), []
    hook = model.pooler.register_forward_hook(lambda module, args, result: seen.append(result))
    results = [model(TOKENS[:, :n]).pooler_output for n in (4, 5)]
    assert len(seen) == 2 and all(map(torch.equal, seen, results))
    hook.remove()
    torch.testing.assert_close(model(TOKENS[:, :4]).pooler_output, results[0])
    assert replays(model)


@torch.no_grad()
def test_weights_may_move_and_are_let_go():
    model, x = anyshape.accelerate(tiny_encoder()), TOKENS[:, :4]
    want = model(x, token_type_ids=(zeros := 0 * x), position_ids=zeros).pooler_output
    model.share_memory()
    (replay,) = replays(model)
    assert torch.equal(model(x, token_type_ids=zeros, position_ids=zeros).pooler_output, want)
    assert model.pooler.dense.weight.data_ptr() in replay.ready().table
    assert_all_was_replayed(model)
    weight = weakref.ref(model.pooler.dense.weight)
    del model, replay
    gc.collect()
    assert weight() is None


def test_what_cannot_be_traced_runs_in_pytorch_with_one_warning():
    eager, model = pair("gpt2")
    for each in (eager, model):
        each.lm_head.register_forward_hook(lambda module, args, y: y if y.sum() > 0 else y + 1)
    feed = prompts(eager, [4])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(written(model, feed, 2), written(eager, feed, 2))
    (message,) = (str(x.message) for x in caught if str(x.message).startswith("anyshape"))
    assert "test_generate.py" in message and "branch" in message


def test_a_result_that_is_a_view_of_another_stays_one():
    config = T.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28
    )
    model = anyshape.accelerate(T.Dinov2Model(config).eval())
    with torch.no_grad():
        for _ in range(2):
            result = model(torch.randn(2, 3, 28, 28))
            result.pooler_output.fill_(7)
            assert (result.last_hidden_state[:, 0] == 7).all()
