"""The disk cache. Every test has an empty one: see conftest.py."""

import functools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from frontends.text_models import parse
from stored.models import assert_is_layer, in_new_process, layer, script_for, weight
from systems import IS_WINDOWS, posix_only

import anyshape
from anyshape.api.cached import KeyedProvider
from anyshape.backends.llvm import assembler
from anyshape.backends.selection import backend_for
from anyshape.compiler import Options
from anyshape.frontends.aten.archive import AtenSource
from anyshape.frontends.extensions import extensions
from anyshape.frontends.model_files import ModelFiles
from anyshape.storage import cache, fingerprint

W = weight(40, 24)


@pytest.fixture
def path(tmp_path):
    onnx.save(layer(W), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    return tmp_path / "m.onnx"


def origin_of(source, w=W, **options):
    model = anyshape.compile(source, **options)
    assert_is_layer(model, w)
    assert model.stats.compilations == 1
    return model.stats.origin


def rewrite(path, data):
    """Neither the size nor the time of the file gives it away."""
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_warm_start_imports_no_compiler(path):
    assert origin_of(path) == "compiled"
    found = in_new_process(f"anyshape.compile({str(path)!r})", 40)
    assert (found["origin"], found["imported"]) == ("cached", [])
    np.testing.assert_allclose(found["y"][0], np.maximum(W.sum(0), 0), atol=1e-4)


def test_options_have_entries_of_their_own(path):
    for expected in ("compiled", "cached"):
        assert origin_of(path) == expected
        assert origin_of(path, shapes={"x": [3, 40]}) == expected
        assert origin_of(layer(W).SerializeToString()) == expected
    assert origin_of(layer(-W).SerializeToString(), -W) == "compiled"


def test_changed_weights_and_graphs_are_noticed(path):
    halves = W.astype(np.float16).astype(np.float32)  # code stores these in 16 bits
    rewrite(path.with_name("weights"), halves.tobytes())
    assert [origin_of(path, halves) for _ in range(2)] == ["compiled", "cached"]
    rewrite(path.with_name("weights"), W.tobytes())
    assert [origin_of(path) for _ in range(2)] == ["compiled", "cached"]
    rewrite(path, path.read_bytes().replace(b"Relu", b"Sign"))
    assert anyshape.compile(path)(W.T)["y"].min() == -1


@pytest.mark.parametrize("megabytes", ["0", "100"], ids=["no cache", "cache"])
def test_a_model_keeps_none_of_its_files_mapped(path, monkeypatch, megabytes):
    """On Windows, the next export could not overwrite them."""
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", megabytes)
    opened, read = [], ModelFiles.read
    monkeypatch.setattr(ModelFiles, "read", lambda *given: opened.append(given[0]) or read(*given))
    for _ in range(2):
        model = anyshape.compile(path)
        assert not opened[-1].mappings
    assert_is_layer(model, W)


def test_the_weights_of_a_large_file_are_not_copied(tmp_path, cache_folder):
    w = weight(2100, 2100) / 40
    onnx.save(layer(w), path := tmp_path / "large.onnx")
    assert [origin_of(path, w) for _ in range(2)] == ["compiled", "cached"]
    assert sum(entry.stat().st_size for entry in cache_folder.iterdir()) < 1e6


def test_a_second_program_is_cached_and_refuses_a_changed_file(tmp_path, monkeypatch):
    proto = parse("g (float[n] x, float[n] y) => (float[?] z) { z = Add(x, y) }")
    onnx.save(proto, path := tmp_path / "m.onnx")
    with pytest.warns(UserWarning, match="same name"):
        anyshape.compile(path)([1.0, 2.0], [1.0])
        monkeypatch.delattr("anyshape.api.provider.compile_module")
        assert anyshape.compile(path)([1.0, 2.0], [1.0])["z"].tolist() == [2, 3]
        model = anyshape.compile(path)
        path.write_bytes(path.read_bytes().replace(b"Add", b"Sub"))
        with pytest.raises(anyshape.ModelError, match="has changed"):
            model([1.0, 2.0], [1.0])


def scale(factor, builder, call):
    return [builder.mul(call.inputs[0], builder.constant(np.float32(factor)))]


def test_a_redefined_operator_is_never_stale(monkeypatch):
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["anyshape" : 1]>
        g (float[n] x) => (float[n] y) { y = anyshape.scale(x) }""")

    for factor in (2, 3):
        monkeypatch.setitem(extensions, "scale", functools.partial(scale, factor))
        assert anyshape.compile(proto.SerializeToString())([1.0])["y"] == factor


def test_a_redefined_operator_in_a_trace_is_never_stale(monkeypatch):
    node = {"name": "y", "op": "anyshape::scale", "args": [[{"value": "x"}], {}], "origin": "y"}
    nodes = [node | {"dtypes": ["float32"]}]
    program = {
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["n"]}],
        "guards": [],
        "graph": {"parameters": ["x"], "nodes": nodes, "results": [{"value": "y"}]},
        "outputs": ["y"],
    }
    for factor in (2, 3):
        monkeypatch.setitem(extensions, "scale", functools.partial(scale, factor))
        provider = KeyedProvider(AtenSource(program, {}), "key", {}, Options(), backend_for("cpu"))
        assert anyshape.Model(provider, "cpu", 1)([1.0])["y"] == factor


def test_directly_called_operators_and_protos_skip_llvm(monkeypatch):
    call = "import anyshape; print(anyshape.ops.scatter_mean([1., 3.], [1, 1], dim=0).tolist())"
    no_llvm = "from anyshape.backends.llvm import assembler; del assembler._prepared; "
    for script in (call, no_llvm + call):
        assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"[0.0, 2.0]"
    origin_of(layer(W))
    monkeypatch.delattr(assembler, "_prepared")
    origin_of(layer(-W), -W)


def test_an_edited_compiler_neither_reads_nor_writes_old_entries(path, tmp_path, monkeypatch):
    copy = shutil.copytree(Path(anyshape.__file__).parent, tmp_path / "anyshape")
    monkeypatch.setattr(fingerprint, "_PACKAGE", copy)
    monkeypatch.setattr(cache, "fingerprint", fingerprint.fingerprint.__wrapped__)
    monkeypatch.setattr(fingerprint, "IMPORTED_AT", time.time())
    assert [origin_of(path) for _ in range(2)] == ["compiled", "cached"]
    (copy / "passes" / "simplify.py").write_text("")
    assert [origin_of(path) for _ in range(2)] == ["compiled", "compiled"]


@pytest.mark.parametrize("how", ["emptied", "cut", "flipped", "swapped"])
def test_damaged_entries_are_replaced(path, cache_folder, how):
    origin_of(path)
    entries = {entry: entry.read_bytes() for entry in cache_folder.iterdir()}
    for (entry, data), other in zip(entries.items(), np.roll([*entries], 1), strict=True):
        flipped = data[:200] + bytes([data[200] ^ 1]) + data[201:]
        ways = {"emptied": b"", "cut": data[:-9], "flipped": flipped, "swapped": entries[other]}
        entry.write_bytes(ways[how])
    assert [origin_of(path) for _ in range(2)] == ["compiled", "cached"]


@pytest.mark.skipif(IS_WINDOWS or os.geteuid() != 0, reason="only root can give a file away")
def test_an_entry_of_another_user_is_a_miss():
    cache.store_bytes({"key": b"code"})
    assert cache.fetch_bytes("key") == b"code"
    os.chown(cache._path("key"), 12345, -1)
    assert cache.fetch_bytes("key") is None


@posix_only
def test_a_full_disk_is_harmless(path, cache_folder, monkeypatch):
    import resource

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    opening = f"anyshape.compile({str(path)!r})"
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert in_new_process(opening, 40, preexec_fn=fill_the_disk)["origin"] == "compiled"
    assert not list(cache_folder.iterdir())


def test_a_cache_that_cannot_be_written_is_harmless(path, monkeypatch):
    monkeypatch.setenv("ANYSHAPE_CACHE_DIR", str(path / "below a file"))
    assert [origin_of(path) for _ in range(2)] == ["compiled", "compiled"]


def test_the_least_recently_used_go_and_other_files_stay(cache_folder, monkeypatch):
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", "1")
    (cache_folder / "notes.code").write_bytes(bytes(2 << 20))
    for key in "abc":
        cache.store_bytes({key: bytes(300_000)})
        os.utime(cache._path(key), (ord(key), ord(key)))
    assert cache.fetch_bytes("a")
    cache.store_bytes({"d": bytes(300_000), "too large": bytes(2 << 20)})
    assert [key for key in [*"abcd", "too large"] if cache.fetch_bytes(key)] == [*"acd"]
    assert (cache_folder / "notes.code").exists()


def test_a_limit_of_zero_turns_it_off(path, cache_folder, monkeypatch):
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", "0")
    origin_of(path)
    assert not list(cache_folder.iterdir())
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", "plenty")
    with pytest.raises(anyshape.Error, match=r"ANYSHAPE_CACHE_MB.*'plenty'"):
        origin_of(path)


def test_processes_that_start_together(path, cache_folder):
    command = [sys.executable, "-c", script_for(f"anyshape.compile({str(path)!r})", 40)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    answers = {process.communicate()[0].partition(b'"y"')[2] for process in processes}
    assert len(answers) == 1 and all(process.returncode == 0 for process in processes)
    assert {entry.suffix for entry in cache_folder.iterdir()} == {".code"}
    assert origin_of(path) == "cached"
