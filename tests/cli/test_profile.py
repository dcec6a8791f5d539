import json

import numpy as np
import onnx
from typer.testing import CliRunner

from anyshape.cli import app

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
layer (float[rows, 32] x) => (float[rows, 64] y) {
    [project] h = MatMul(x, w)
    [share] y = Softmax(h)
}
"""


def test_the_profile_counts_each_kernel(tmp_path):
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((32, 64), "f4"), "w"))
    onnx.save(model, tmp_path / "model.onnx")
    command = ["bench", str(tmp_path / "model.onnx"), "--duration", "0", "-s", "rows=10"]
    trace = tmp_path / "trace.json"
    result = CliRunner().invoke(app, [*command, "-s", "rows=3", "--trace", str(trace), "--json"])
    report = json.loads(result.stdout)
    assert min(report["limits"].values()) > 0
    profile = {row["kind"]: (row["launches"], row["nodes"]) for row in report["runs"][0]["profile"]}
    assert profile == {
        "matmul": (1, ["node 'project' (MatMul)"]),
        "loop": (1, ["node 'share' (Softmax)"]),
    }
    events = json.loads(trace.read_text())["traceEvents"]
    products = [event["args"] for event in events if event["name"].startswith("matmul")]
    expected = [(2 * rows * 32 * 64, 4 * (rows * 32 + 32 * 64 + rows * 64)) for rows in (10, 3)]
    assert [(product["operations"], product["bytes"]) for product in products] == expected
    assert "'share' (Softmax)" in CliRunner().invoke(app, [*command, "--profile"]).stdout
