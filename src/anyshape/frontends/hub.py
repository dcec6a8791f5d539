"""Downloads a model's files from the Hugging Face Hub, all from one commit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from anyshape.errors import ModelError


class _Addresses(huggingface_hub.HfFileSystem):
    """Parses without asking the Hub, so that a file in the cache opens offline.

    `parse_hf_uri` would do, but optimum needs a huggingface_hub that is too old to have it.
    """

    def _repo_and_revision_exist(self, *_: Any, **__: Any) -> tuple[bool, None]:
        return True, None


class HubFile:
    def __init__(self, address: str) -> None:
        """Downloads `hf://owner/repo[@revision]/file` to `path`."""
        self._address = address
        try:
            place: Any = _Addresses().resolve_path(address)
        except (ValueError, OSError, NotImplementedError):
            place = None
        if "/" not in getattr(place, "repo_id", "") or ".." in place.path_in_repo.split("/"):
            raise ModelError(f"'{address}' is not of the form hf://owner/repo/file.onnx")
        self._repo = {"repo_id": place.repo_id, "repo_type": place.repo_type}
        self._name = PurePosixPath(place.path_in_repo)
        if not self._name.parts:
            raise self._needs_a_file(place.revision)
        self.path = self._download(self._name, place.revision)
        # The cache keeps a file at snapshots/<commit>/<name>.
        self._commit = self.path.parents[len(self._name.parts) - 1].name

    def fetch_beside(self, name: str) -> None:
        """A branch may move between two downloads, which would pair a graph with other weights."""
        self._download(self._name.parent / name, self._commit)

    def _download(self, name: PurePosixPath, revision: str) -> Path:
        with self._failing("download" if name == self._name else f"download '{name}' for"):
            found = huggingface_hub.hf_hub_download(
                filename=str(name), revision=revision, **self._repo
            )
        return Path(found)

    def _needs_a_file(self, revision: str) -> ModelError:
        with self._failing("list the files of"):
            names = huggingface_hub.list_repo_files(revision=revision, **self._repo)
        models = ", ".join(name for name in names if name.lower().endswith(".onnx"))
        advice = f": add one of its ONNX files, {models}" if models else ", and has no ONNX file"
        return ModelError(f"'{self._address}' is a repository{advice}")

    @contextlib.contextmanager
    def _failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client and its HTTP library share no base class
            reason = " ".join(str(error).split())
            raise ModelError(f"cannot {action} '{self._address}': {reason}") from error
