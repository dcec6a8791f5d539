"""A real model from the Hugging Face Hub, on real sentences."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import anyshape

REPOSITORY, FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
ADDRESS = f"hf://{REPOSITORY}/{FILE}"
SENTENCES = [
    "The cat is asleep on the windowsill.",
    "A kitten naps by the window.",
    "Interest rates rose for the third quarter in a row, and the bond market took it badly.",
    "The central bank has raised borrowing costs again.",
]

pytestmark = pytest.mark.xdist_group("minilm")


def tokenised(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([each.ids for each in encodings]),
        "attention_mask": np.array([each.attention_mask for each in encodings]),
        "token_type_ids": np.array([each.type_ids for each in encodings]),
    }


def test_sentences_are_embedded_as_onnxruntime_embeds_them():
    model = anyshape.compile(ADDRESS)
    reference = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, FILE))
    for sentences in ([""], SENTENCES[:1], [" ".join(SENTENCES * 2)], SENTENCES):
        feed = tokenised(sentences)
        (got,), (want,) = model(feed).values(), reference.run(None, feed)
        assert got.shape == want.shape
        assert np.linalg.norm(got - want) < 1e-5 * np.linalg.norm(want)
    assert model.stats.compilations == 1
    assert not model.stats.fallbacks

    vectors = (got * feed["attention_mask"][..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = (vectors @ vectors.T - 2 * np.eye(len(SENTENCES))).argmax(axis=1)
    assert nearest.tolist() == [1, 0, 3, 2]


def test_the_command_runs_it_with_no_other_argument():
    command = [sys.executable, "-m", "anyshape.cli", "run", ADDRESS, "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (output,) = json.loads(result.stdout)["outputs"]
    assert output["shape"] == [1, 16, 384]
    assert output["min"] < 0 < output["max"]


def test_the_example_in_the_readme_runs():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    example, *_ = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    names = {}
    exec(example, names)
    assert np.isfinite(names["outputs"]["last_hidden_state"]).all()
