import numpy as np
import onnx
import pytest
import torch

import anyshape

POOLED_AND_NOT = """
    <ir_version: 10, opset_import: ["": 20]>
    g (float[n, {seq}, 4] x, int64[n, {seq}] mask) => (y, pooled) <int64[1] one = {{1}}> {{
        y = Exp(x)
        pooled = ReduceSum<keepdims=0>(y, one)
    }}
"""
X, MASK = np.ones((2, 4, 4), np.float32), np.array([[1, 1, 0, 0], [0, 1, 1, 1]])


def model(seq="seq"):
    return onnx.parser.parse_model(POOLED_AND_NOT.format(seq=seq))


@pytest.mark.parametrize("seq", ["seq", 4])
def test_only_the_outputs_with_the_masks_rows_are_zeroed(seq, tmp_path):
    compiled = anyshape.compile(model(seq), skip_padding="mask")
    compiled.save(tmp_path / "m.anyshape")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("anyshape.api.saved._is_usable", lambda *_: False)
        rebuilt = anyshape.load(tmp_path / "m.anyshape")
    for got in (compiled(X, MASK), rebuilt(X, MASK)):
        np.testing.assert_allclose(got["y"], np.exp(X) * MASK[..., None], 1e-6)
        np.testing.assert_allclose(got["pooled"], np.exp(X).sum(1), 1e-6)


def test_the_program_that_assumes_nothing_zeroes_the_same_outputs():
    with pytest.warns(UserWarning):
        got = anyshape.compile(model(), skip_padding="mask")(X, MASK[:1])
    np.testing.assert_allclose(got["y"], np.exp(X) * MASK[:1, :, None], 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip_padding": "masks"}, r"names 'masks', but the model reads \['x', 'mask'\]"),
        ({"skip_padding": "x"}, "'x' has rank 3"),
        ({"skip_padding": True}, "is the name of an input, not True"),
        ({"skip_padding": "mask", "shapes": {"mask": ["a", "b"]}}, "finds no output"),
    ],
)
def test_a_wrong_name_is_refused(options, message):
    with pytest.raises(anyshape.ModelError, match=message):
        anyshape.compile(model(), **options)


def test_a_module(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    module = BertModel(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)).eval()

    def feed(*lengths):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return {"input_ids": torch.randint(9, mask.shape), "attention_mask": mask}

    compiled = anyshape.compile(module, feed(3, 5), skip_padding="attention_mask")
    given = feed(16, 2, 9)
    with torch.no_grad():
        got, want = compiled(**given), module(**given)
    want.last_hidden_state *= given["attention_mask"][..., None]
    torch.testing.assert_close(tuple(got.values()), tuple(want.values()))
    compiled.save(tmp_path / "m.anyshape")
    loaded = anyshape.load(tmp_path / "m.anyshape")({k: x.numpy() for k, x in given.items()})
    torch.testing.assert_close(tuple(map(torch.tensor, loaded.values())), tuple(want.values()))
