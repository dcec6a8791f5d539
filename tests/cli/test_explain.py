"""`anyshape explain`, `anyshape compile`, and progress on a terminal."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from cli.commands import invoke, report
from frontends.text_models import parse
from playwright.sync_api import sync_playwright
from stored.models import weight, with_weights
from systems import ODD_NAMES, posix_only

import anyshape

LAYERS = 5
NAMES = ["<script>", "</script><script>document.title = 'run'</script>", "<img src=x>\x1b[2J"]
SIZES = "-s rows=6"


@pytest.fixture(autouse=True)
def files(folder):
    layers = " ".join(
        f"[product{i}] p{i} = MatMul(x{i}, w{i})  [bend{i}] t{i} = Tanh(p{i}) "
        f"[share{i}] x{i + 1} = Softmax(t{i})"
        for i in range(LAYERS)
    )
    text = f"""g (float[rows, 32] x0, float[rows, 2, 2] m) => (float[?, ?] y, float[?] d)
        {{ {layers}  [volume] d = Det(m)  [cut] y = Reshape(x{LAYERS}, shape) }}"""
    weights = {f"w{i}": weight(32, 32, seed=i) for i in range(LAYERS)}
    model = with_weights(text, shape=np.array([-1, 64]), **weights)
    for node, name in zip(model.graph.node, NAMES, strict=False):
        node.name = name
    onnx.save(model, "m.onnx")


def group_of(found, name):
    main = (group for group in found["groups"] if group["phase"] == "main")
    return next(group for group in main if name in [node["name"] for node in group["nodes"]])


def test_groups_guards_and_the_profile():
    found = report(f"explain m.onnx {SIZES}")
    product, softmax = group_of(found, "product1"), group_of(found, "share1")
    assert product is group_of(found, "bend1") and product["kind"] == "matmul"
    assert "epilogue" in product["results"][0]["stored_because"]
    assert product["results"][0]["shape"] == [6, 32]
    assert softmax["reads"] == [product["id"]]
    assert group_of(found, NAMES[0])["inputs"] == ["x0"]
    assert group_of(found, "volume")["outputs"] == ["d"]
    assert [repeat["period"] for repeat in found["repeats"]] == [2]
    assert [guard["origin"] for guard in found["guards"]] == ["node 'cut' (Reshape)"]
    assert "NumPy runs 'volume'" in found["findings"][0]["text"]
    assert sum(row["launches"] for row in found["profile"]["kernels"]) == 2 * LAYERS
    assert product["profile"]["gflops"] * product["profile"]["ms"] == pytest.approx(12288e-6)


def test_the_memory_plan_is_the_one_that_runs():
    memory = report("explain m.onnx -s rows=1000 --no-profile")["memory"]
    assert len(memory["buffers"]) == 2 * LAYERS - 1
    for a, b in itertools.combinations(memory["buffers"], 2):
        if a["first"] <= b["last"] and b["first"] <= a["last"]:
            assert abs(a["offset"] - b["offset"]) >= a["bytes"] == 128_000
    model = anyshape.compile("m.onnx")
    model(weight(1000, 32), weight(1000, 2, 2))
    assert memory["arena_bytes"] <= model.stats.arena_bytes <= 1.2 * memory["arena_bytes"]


def test_text_has_every_part_and_no_control_characters():
    text = invoke(f"explain m.onnx {SIZES}").stdout
    for part in ("Profile", "<script> (MatMul)", "not fused further", "Guards: 1", "Memory plan"):
        assert part in text
    assert "Host program: init" in text and "Host program: main" in text
    assert "\x1b" not in text


@pytest.mark.parametrize("line", ["run", "bench --duration 0", "explain --ir host"])
def test_the_name_of_a_fallback_cannot_drive_the_terminal(line):
    proto = parse("g (float[n, 2, 2] x) => (float[n] y) { y = Det(x) }")
    proto.graph.node[0].name = "wipe\x1b[2J"
    onnx.save(proto, "det.onnx")
    assert "wipe\\x1b[2J" in invoke(f"{line} det.onnx").stdout


def test_every_stage_has_a_listing():
    known = invoke("explain m.onnx --ir other", 1).stderr.partition("one of ")[2].strip()
    listings = {name: report(f"explain m.onnx --ir {name}")["ir"] for name in known.split(", ")}
    assert "= MatMul(" in listings["imported"] and "= PanelMatMul(" in listings["pack-weights"]
    assert "call NumPy for volume" in listings["host"] and "MatmulKernel" in listings["kernels"]
    assert "MatmulKernel in main" in listings["fusion"] and "it is an output" in listings["fusion"]
    assert "define " in listings["llvm"] and "main:" in listings["assembly"]


def test_a_model_that_cannot_be_run_is_still_explained():
    refused = invoke("explain m.onnx -s rows=3 --json")
    assert "no profile" in refused.stderr and json.loads(refused.stdout)["groups"]
    assert report("explain m.onnx --target cpu:neoverse-n1")["groups"]


@pytest.mark.parametrize("option", ["--profile", "--no-profile"])
def test_control_flow_pinned_inputs_and_sizes_from_data(option):
    proto = parse("""g (float[n, 4] x, int64[1] axis, int64 trips) => (float[?] y, float[?] z) {
        found = NonZero(x)  floats = Cast<to = 1>(found)  soft = Softmax(floats)
        square = Transpose(soft)  gram = MatMul(square, soft)
        y = ReduceSum<keepdims = 0>(gram, axis)
        z = Loop(trips, , y) <body = b (int64 i, bool c, float[?] s) => (bool k, float[?] t)
            { k = Identity(c)  [step] t = Exp(s) }> }""")
    onnx.save(proto, "flow.onnx")
    np.savez("feed.npz", axis=[0], trips=3)
    found = report(f"explain flow.onnx -i feed.npz -s n=16 {option}")
    step = group_of(found, "step")
    assert step["inside"] == ["loop"]
    assert found["memory"]["is_estimate"] == (option == "--no-profile")
    if option == "--profile":
        assert step["profile"]["launches"] == 3 and step["results"][0]["shape"] == [64]


def test_the_page_in_chromium(tmp_path):
    invoke(f"explain m.onnx {SIZES} --html page.html")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")  # or Playwright's own
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        problems, requests = [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := (tmp_path / "page.html").as_uri())
        rows = page.locator(".row[data-group]")
        assert rows.count() < 2 * LAYERS
        page.click(".row.fold")
        assert rows.count() == 2 * LAYERS + 1
        for name in NAMES:
            page.fill("#search", name[:9])
            rows.last.click()
            shown = name.replace("\x1b", "\\x1b")  # a control character is spelled out
            assert shown in page.locator("#details code").all_text_contents()
        page.locator("#memory-chart rect").nth(1).click()
        assert "Why fusion ends here" in page.inner_text("#details")
        assert page.locator("#memory-chart rect").count() == 2 * LAYERS - 1
        assert page.locator("#timings rect").count() == 2 * LAYERS
        assert page.evaluate("[document.scripts.length, document.images.length]") == [2, 0]
        assert page.title().startswith("m.onnx")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert (problems, requests) == ([], [address])


def test_compile_writes_a_file_that_other_commands_take():
    onnx.save(parse("g (float[1, 3] x) => (float[1, 3] y) { y = Neg(x) }"), "fixed.onnx")
    written = report("compile fixed.onnx -o m.anyshape --shape x=n,3")
    assert (written["bytes"], written["programs"]) == (os.path.getsize("m.anyshape"), 1)
    ran = report("run m.anyshape -s n=5")
    assert (ran["origin"], ran["outputs"][0]["shape"]) == ("loaded", [5, 3])
    assert report("explain m.anyshape --no-profile")["groups"][0]["title"] == "Neg"
    assert "saved anyshape model" in report("shapes m.anyshape", 1)["error"]
    for name in ODD_NAMES:
        assert "caf\\udce9" in invoke(["compile", "fixed.onnx", "-o", name]).stdout
    assert "cannot save" in report("compile fixed.onnx -o nowhere/m", 1)["error"]
    assert "no compiled code" in invoke("compile m.onnx -o numpy.anyshape").stdout


@posix_only
def test_progress_shows_on_a_terminal_and_stays_out_of_the_results():
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "anyshape.cli", "compile", "m.onnx", "-o", "m", "--json"]
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # the terminal closes
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    assert b"Compiling: fusion" in shown and b"Writing the weights" in shown
    assert json.loads(process.communicate()[0])["output"] == "m"
    assert invoke("compile m.onnx -o m").stderr == ""
