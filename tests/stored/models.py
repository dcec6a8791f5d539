"""What the tests of saved models and of the cache share."""

import json
import subprocess
import sys

import numpy as np
import onnx
from frontends.text_models import parse

COMPILER = (
    "onnx",
    "torch",
    "ml_dtypes",
    "anyshape.graph",
    "anyshape.backends.llvm",
    "anyshape.dims",
)


def weight(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return model


def layer(w):
    rows, columns = w.shape
    text = f"g (float[n, {rows}] x) => (float[n, {columns}] y) {{ p = MatMul(x, w)  y = Relu(p) }}"
    return with_weights(text, w=w)


def assert_is_layer(model, w, rows=3):
    x = weight(rows, len(w), seed=9)
    np.testing.assert_allclose(model(x)["y"], np.maximum(x @ w, 0), atol=2e-4)


def overwrite(path, data):
    """Writes without truncating, which Windows refuses for a mapped file."""
    with path.open("r+b") as file:
        file.write(data)


def script_for(opening, width):
    return f"""
import json, sys, numpy, anyshape
model = {opening}
y = model(numpy.ones((2, {width}), "float32"))["y"]
imported = [name for name in {COMPILER} if name in sys.modules]
print(json.dumps(dict(origin=model.stats.origin, imported=imported, y=y.tolist())))
"""


def in_new_process(opening, width, **options):
    command = [sys.executable, "-c", script_for(opening, width)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout)
