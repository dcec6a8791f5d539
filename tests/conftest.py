"""No test sees the user's cache, or what another test has left in one."""

import tempfile
from pathlib import Path

import pytest

from anyshape.backends.llvm import assembler


@pytest.fixture(scope="session", autouse=True)
def cache_of_wider_fixtures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYSHAPE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("ANYSHAPE_CACHE_MB", raising=False)
        yield


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("ANYSHAPE_CACHE_DIR", folder)
        yield Path(folder)


@pytest.fixture(scope="session", autouse=True)
def micro_kernels_compiled_once():
    """LLVM's answer depends on its input alone, and most tests would ask for the same routines."""
    prepared, emit_object, objects = assembler._prepared, assembler._emit_object, {}

    def keyed(text, target):
        machine, module = prepared(text, target)
        module.key = None if "@kernel" in text or "@steps" in text else (target.key, text)
        return machine, module

    def remembered(machine, module):
        if module.key and module.key not in objects:
            objects[module.key] = emit_object(machine, module)
        return objects.get(module.key) or emit_object(machine, module)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assembler, "_prepared", keyed)
        patch.setattr(assembler, "_emit_object", remembered)
        yield
