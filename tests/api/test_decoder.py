import numpy as np
import onnx.parser
import onnxruntime
import pytest
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import anyshape

IDS = np.random.default_rng(0).integers(0, 50, (3, 90))


def export(model, path):
    """Writes a causal language model as one graph for both the prompt and the later steps."""

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask, position_ids, past):
            cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
            logits = self.model(input_ids, attention_mask, position_ids, cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    config = model.config
    slots = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    ids, mask = (torch.ones(2, length, dtype=torch.int64) for length in (3, 8))
    past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in slots]
    new = {0: "batch", 1: "seq"}
    torch.onnx.export(
        Step().eval(),
        (ids, mask, ids.cumsum(1) + 4, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past.{s}" for s in slots)],
        output_names=["logits", *(f"present.{slot}" for slot in slots)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * len(slots)),
        verbose=False,
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, initializer_range=0.3, **sizes, **heads))
    path = tmp_path_factory.mktemp("llama") / "model.onnx"
    export(model.eval(), path)
    return model.requires_grad_(False), anyshape.Decoder(path), path


def close(got, want):
    np.testing.assert_allclose(got, want, 2e-4, 2e-4)


def test_a_language_model(llama):
    model, decoder, path = llama
    assert [info.name for info in decoder.inputs] == ["input_ids", "attention_mask", "position_ids"]
    assert len(decoder.cache_names) == 4
    want, decoding = model(torch.tensor(IDS)).logits.numpy(), decoder.start(capacity=4)
    for start, stop, last in [(0, 7, None), (7, 8, 1), (8, 80, 2), (80, 85, 0), (85, 90, 99)]:
        outputs = decoding.step(IDS[:, start:stop], last=last)
        assert list(outputs) == ["logits"]
        close(outputs["logits"], want[:, start if last is None else max(stop - last, start) : stop])
    decoding.rewind(20)
    decoding.select([2, 0, 0, 1])
    close(decoding.step(IDS[[2, 0, 0, 1], 20:22])["logits"], want[[2, 0, 0, 1], 20:22])
    assert (decoding.length, decoder.stats.compilations) == (22, 1)

    padded, mask = decoder.start(), np.arange(9) >= np.array([[0], [4], [8]])
    padded.step(input_ids=IDS[:, :9], attention_mask=mask)
    got = padded.step(IDS[:, 9:10])["logits"]
    for row, start in enumerate([0, 4, 8]):
        close(got[row, 0], model(torch.tensor(IDS[row : row + 1, start:10])).logits[0, -1])

    narrow = anyshape.Decoder(path, precision="half").start()
    got = [narrow.step(IDS[:, start:stop])["logits"] for start, stop in [(0, 40), (40, 41)]]
    assert 1e-5 < abs(np.concatenate(got, 1) - want[:, :41]).max() < 0.05
    assert {x.dtype.name for x in narrow._kv_cache.arrays.values()} == {"float16"}


def parsed(text):
    imports = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>'
    return onnx.parser.parse_model(imports + text)


LOOKUP = """
g (int64[b, s] ids, float[2, b, ?, 4] past, float[b, ?, 4] other)
  => (float[b, s, 4] y, float[2, b, t, 4] present, float[b, t, 4] more)
  <float[3, 4] table = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, int64[1] zero = {0},
   int64[2] across = {0, 2}, int64[1] one = {1}> {
  x = Gather(table, ids)
  half = Unsqueeze(x, zero)
  new = Concat<axis = 0>(half, half)
  present = Concat<axis = 2>(past, new)
  more = Concat<axis = 1>(other, x)
  all = ReduceSum<keepdims = 0>(present, across)
  mean = ReduceMean(more, one)
  row = Unsqueeze(all, one)
  y = Sum(x, row, mean)
}"""


def test_a_failed_step_changes_nothing_and_history_stays_in_place():
    decoder = anyshape.Decoder(parsed(LOOKUP))
    decoding, table = decoder.start(), np.arange(1, 13, dtype=np.float32).reshape(3, 4)
    decoding.step([[0, 1], [2, 2], [1, 1]])
    memory = dict(decoding._kv_cache.arrays)
    for refused, cause in [
        (lambda: decoding.step([[0], [3], [0]]), "index 3 is out of range"),
        (lambda: decoding.step([[0]]), "holds 3 sequences, but this step has 1"),
        (lambda: decoding.step(idz=[[0]]), "idz"),
        (lambda: decoding.step([[0]] * 3, last=-1), "last must be"),
        (lambda: decoding.rewind(3), "the length is 2"),
        (lambda: decoding.select([3]), "within the batch of 3"),
    ]:
        with pytest.raises(anyshape.InputError, match=cause):
            refused()
    x = table[[[0, 1, 2], [2, 2, 0], [1, 1, 1]]]
    want = x[:, 2:] + 2 * x.sum(1, keepdims=True) + x.mean(1, keepdims=True)
    close(decoding.step([[2], [0], [1]])["y"], want)
    assert all(decoding._kv_cache.arrays[name] is array for name, array in memory.items())
    decoding.rewind(2)
    decoding.select([1])
    close(decoding.step([[0]])["y"], want[1:2])


@pytest.mark.parametrize("batch", [2, 3])
def test_a_fixed_batch_is_told_from_the_axis_of_keys_and_values(batch):
    model = parsed(f"""g (float[{batch}, s, 1] x, float[2, {batch}, 1, p, 1] past)
        => (float[?] y, float[?] present) <int64[2] new = {{0, 2}}, int64[3] rest = {{2, 3, 4}}> {{
        keys = Unsqueeze(x, new)  values = Neg(keys)  both = Concat<axis = 0>(keys, values)
        present = Concat<axis = 3>(past, both)  y = ReduceSum<keepdims = 0>(present, rest) }}""")
    decoding, x = anyshape.Decoder(model).start(), np.arange(1, batch + 1, dtype=np.float32)
    decoding.step(x[:, None, None])
    with pytest.raises(anyshape.InputError, match=f"cannot hold 1 chosen sequences out of {batch}"):
        decoding.select([0])
    decoding.select(np.arange(batch)[::-1])
    close(decoding.step(0 * x[:, None, None])["y"], [x[::-1], -x[::-1]])


def test_a_model_without_a_cache_is_refused():
    model = parsed("g (float[n] x, bool[1] use_cache) => (float[n] y) { y = Relu(x) }")
    with pytest.raises(anyshape.ModelError, match=r"no key-value cache.*'use_cache'"):
        anyshape.Decoder(model)


def test_the_fused_attention_operator_and_a_constant_switch():
    model = parsed("""
    g (float[b, s, 64] x, int64[b, t] attention_mask, float[b, 1, p, 16] pk, float[b, 1, p, 16] pv,
       bool negates) => (float[b, s, 32] y, float[b, 1, t, 16] k, float[b, 1, t, 16] v)
      <int64[1] one = {1}, int64 axis = {1}> {
      counts = ReduceSum<keepdims = 0>(attention_mask, one)
      lasts = Sub(counts, one)
      seqlens = Cast<to = 6>(lasts)
      shape = Shape(attention_mask)
      length = Gather(shape, axis)
      total = Cast<to = 6>(length)
      z, k, v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
        x, "", "", pk, pv, seqlens, total)
      minus = Neg(z)
      y = Where(negates, minus, z)
    }""")
    x, empty = np.random.default_rng(0).random((1, 9, 64), np.float32), np.zeros((1, 1, 0, 16), "f")
    feed = {"x": x, "attention_mask": np.ones((1, 9), int), "pk": empty, "pv": empty}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    want = session.run(["y"], {**feed, "negates": np.array(True)})[0]
    decoding = anyshape.Decoder(model, constants={"negates": True}).start()
    close(decoding.step(x[:, :6])["y"], want[:, :6])
    with pytest.raises(anyshape.InputError, match="cannot take padded sequences"):
        decoding.step(x[:, 6:], [[1, 1, 0]])
    close(decoding.step(x[:, 6:], last=1)["y"], want[:, 8:])
