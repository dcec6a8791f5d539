"""No test sees the user's cache, or what another test has left in one."""

import tempfile
from pathlib import Path

import pytest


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
