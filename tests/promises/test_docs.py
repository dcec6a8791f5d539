"""Each page's examples run, given the names that the page takes for granted."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
import transformers

import anyshape

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
IDS = np.array([[0, 2, 1]])
LOOKUP = """<ir_version: 10, opset_import: ["" : 20]>
g (int64[b, s] input_ids, %s) => (float[b, s, 3] logits %s)
  <float[3, 3] table = {0, 1, 0, 0, 0, 1, 1, 0, 0}> { logits = Gather(table, input_ids) %s }"""


def saved(path, inputs, outputs="", nodes=""):
    text = (LOOKUP % (inputs, outputs, nodes)).replace(", )", ")")
    onnx.save(onnx.parser.parse_model(text), path)
    return onnx.load(path)


def reference():
    saved("model.onnx", "int64[b, s] attention_mask")
    rule = '{"shape": {"inputs": [["s0", "s1"], ["s1", "s2"]], "outputs": [["s0", "s2"]]}}'
    arguments = {"params": IDS, "indices": np.array([0]), "json_text": rule}
    return {"source": "model.onnx", "example_inputs": None, "ids": IDS, "mask": IDS, **arguments}


def decoding():
    cache = "present = Concat<axis = 1>(past, logits)"
    saved("smollm2.onnx", "float[b, p, 3] past", ", float[b, t, 3] present", cache)
    return {"prompt": [0, 1]}


def one_input():
    proto = saved("model.onnx", "")
    anyshape.compile(proto).save("model.anyshape")
    return {"ids": IDS, "x": IDS, "model_proto": proto}


def pytorch():
    class Masked(torch.nn.Module):
        def forward(self, input_ids, attention_mask):
            return input_ids * attention_mask

    ids, other = torch.ones(2, 3), torch.ones(4, 5)
    program = torch.export.export(Masked(), (ids, ids + 1))
    tensors = {"ids": ids, "mask": ids + 1, "other_ids": other, "other_mask": other}
    return {"module": Masked(), "exported_program": program, **tensors}


def experts():
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 3}
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    shapes = {"x": (5, 8), "router": (8, 8), "gate_up": (8, 8, 8), "down": (8, 4, 8)}
    arrays = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    return {"model": transformers.MixtralForCausalLM(config), **arrays}


def training():
    net = torch.nn.Linear(4, 3)
    batches = [(torch.ones(rows, 4), torch.zeros(rows).long()) for rows in (2, 5)]
    optimiser, loss = torch.optim.SGD(net.parameters()), torch.nn.functional.cross_entropy
    return {"net": net, "batches": batches, "optimiser": optimiser, "cross_entropy": loss}


GIVEN = {
    "decoding.md": decoding,
    "mixture-of-experts.md": experts,
    "onnxruntime.md": one_input,
    "precision.md": one_input,
    "pytorch.md": pytorch,
    "reference.md": reference,
    "saved-models.md": one_input,
    "training.md": training,
}
# By a word in them: examples that other tests run.
ELSEWHERE = {
    "@step(": "tests/fuzz/families",
    "from_pretrained": "tests/pytorch/test_generate.py",
    "hf://": "tests/api/test_minilm.py",
    "init_process_group": "tests/moe/test_parallel.py",
    "_set_params_and_buffers_to_ignore_for_model": "tests/moe/test_parallel.py",
    '"cuda"': "tests/devices",
    "replace_onnxruntime": "tests/clients/test_replacing.py",
    "from launcher": "tests/devices",
}


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [block for block in blocks if not any(word in block for word in ELSEWHERE)]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.stem != "operator-kit"], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    modules = (anyshape, onnx, onnxruntime, torch)
    names = {"np": np, **{m.__name__: m for m in modules}, **GIVEN.get(page.name, dict)()}
    for block in examples(page):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"
