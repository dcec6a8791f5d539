"""A small BERT, as each of torch's two exporters writes it."""

import numpy as np
import onnxruntime
import pytest

import anyshape

VOCABULARY, POSITIONS = 99, 512
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]

pytestmark = [pytest.mark.xdist_group("bert"), pytest.mark.filterwarnings("ignore")]


def feed(batch, seq):
    generator = np.random.default_rng(seq)
    mask = np.arange(seq) < generator.integers(1, seq + 1, (batch, 1))
    ids, segments = (generator.integers(limit, size=(batch, seq)) for limit in (VOCABULARY, 2))
    return dict(zip(INPUTS, [ids, mask.astype(np.int64), segments], strict=True))


def export(path, layers, dynamo):
    import torch
    from transformers import BertConfig, BertModel

    class Flat(torch.nn.Module):
        def __init__(self, bert):
            super().__init__()
            self.bert = bert

        def forward(self, *tensors):
            result = self.bert(**dict(zip(INPUTS, tensors, strict=True)))
            return result.last_hidden_state, result.pooler_output

    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=112,
        max_position_embeddings=POSITIONS,
    )
    torch.manual_seed(0)
    module = Flat(BertModel(config)).eval()
    for parameter in module.parameters():  # an exporter would fold biases of 0 and gains of 1
        parameter.data += 0.1 * torch.randn_like(parameter)
    axes = {0: "batch", 1: "seq"}
    if dynamo:
        options = {"dynamic_shapes": ((axes,) * len(INPUTS),)}
    else:
        options = {"dynamic_axes": dict.fromkeys(INPUTS, axes), "opset_version": 14}
    example = tuple(map(torch.from_numpy, feed(3, 37).values()))
    names = {"input_names": INPUTS, "output_names": ["hidden", "pooled"]}
    torch.onnx.export(module, example, path, dynamo=dynamo, verbose=False, **names, **options)
    return path


@pytest.fixture(scope="module", params=[True, False], ids=["dynamo", "torchscript"])
def paths(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return {layers: export(folder / f"{layers}.onnx", layers, request.param) for layers in (1, 3)}


@pytest.fixture(scope="module")
def model(paths):
    return anyshape.compile(paths[3])


def test_one_compilation_matches_onnxruntime_at_every_shape(paths, model):
    reference = onnxruntime.InferenceSession(paths[3])
    for shape in [(1, 1), (4, 1), (1, 7), (3, 37), (8, 64), (2, 129), (1, POSITIONS)]:
        expected = reference.run(None, feed(*shape))
        for got, want in zip(model(feed(*shape)).values(), expected, strict=True):
            assert got.shape == want.shape
            assert np.linalg.norm(got - want) < 1e-5 * np.linalg.norm(want)
    assert model.stats.compilations == 1
    assert not model.stats.fallbacks


def test_an_empty_batch_runs_on_the_same_code(model):
    outputs = model(feed(0, 9))
    assert [y.shape for y in outputs.values()] == [(0, 9, 64), (0, 64)]
    assert model.stats.compilations == 1


def test_a_layer_takes_at_most_eight_kernels(paths, model):
    assert 0 < model.stats.kernels - anyshape.compile(paths[1]).stats.kernels <= 2 * 8


def test_the_limit_on_the_length_is_derived_and_enforced(model):
    assert f"seq <= {POSITIONS}" in model.constraints
    with pytest.raises(anyshape.InputError, match=rf"(?s)(?=.*input_ids)(?=.*{POSITIONS})"):
        model(feed(1, POSITIONS + 1))
    assert model(feed(1, 5))["hidden"].shape == (1, 5, 64)
    assert model.stats.compilations == 1


def test_a_token_past_the_vocabulary_is_refused(model):
    arrays = feed(8, 64)
    before = model(arrays)
    ids = arrays["input_ids"].copy()
    ids[-1, -1] = VOCABULARY
    with pytest.raises(anyshape.InputError, match=r"(?s)(?=.*input_ids)(?=.*\b9[89]\b)"):
        model(arrays | {"input_ids": ids})
    np.testing.assert_equal(model(arrays), before)
