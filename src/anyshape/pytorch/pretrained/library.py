"""A model's recordings, in memory and on disk, and the kinds of call that cannot have one."""

from __future__ import annotations

import collections
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from anyshape.pytorch.compiled_graph import TorchOptions
from anyshape.pytorch.pretrained.recording import Recording, watch_for
from anyshape.pytorch.pretrained.replay import Replay
from anyshape.pytorch.pretrained.watch import Reads, Watch
from anyshape.storage import cache as disk

_MOST_RECORDINGS = 16
_MOST_REFUSALS = 3  # a model that changes itself in every call is not traced in every call


class Library:
    """A `key` describes a call's arguments, all but their sizes."""

    def __init__(
        self, module: torch.nn.Module, forward: Callable[..., Any], options: TorchOptions
    ) -> None:
        self._module, self._forward, self._options = module, forward, options
        self.replays: dict[Any, list[Replay]] = {}
        self.refusals = collections.Counter[Any]()
        self._refused_as: dict[Any, Watch] = {}

    @property
    def is_full(self) -> bool:
        return sum(map(len, list(self.replays.values()))) >= _MOST_RECORDINGS

    def current(self, key: Any) -> Sequence[Replay]:
        if not all(replay.watch.is_unchanged() for replay in self.replays.get(key, ())):
            self.sweep()
        return self.replays.get(key, ())

    def sweep(self) -> None:
        """Drops what no longer holds, so that nothing keeps weights that the model has let go."""
        for key, replays in list(self.replays.items()):
            self.replays[key] = [x for x in replays if x.watch.is_unchanged() or self._follows(x)]
        for key, watch in list(self._refused_as.items()):
            if not watch.is_unchanged():
                self._refused_as.pop(key, None)

    def _follows(self, replay: Replay) -> bool:
        recording = replay.recording
        watch = watch_for(self._module, self._forward, recording.classes, recording.reads)
        if watch.digest == recording.digest:
            replay.follow(self._module, watch)
        return watch.digest == recording.digest

    def add(self, key: Any, recording: Recording) -> None:
        if self._follows(replay := Replay(recording, self._options)):
            self.replays[key] = [replay, *self.replays.get(key, ())]

    def is_refused(self, key: Any) -> bool:
        watch = self._refused_as.get(key)
        return self.refusals[key] >= _MOST_REFUSALS or bool(watch and watch.is_unchanged())

    def refuse(self, key: Any) -> None:
        """That holds until the model changes."""
        self.refusals[key] += 1
        self._refused_as[key] = Watch(self._module, Reads())

    def name_on_disk(self, key: Any) -> str | None:
        """Returns None for a model whose tensors are not all plain ones on the CPU."""
        versions, watch = (
            (torch.__version__, transformers.__version__, sys.version),
            Watch(self._module, Reads()),
        )
        name = "recordings", versions, key, self._options.precision == "full", watch.digest
        return None if watch.has_foreign_tensors else repr(name)

    def fetch(self, key: Any, name: str) -> None:
        known = [replay.recording.program for replay in self.replays.get(key, ())]
        for recording in pickle.loads(disk.fetch_bytes(name) or pickle.dumps([])):
            if recording.program not in known:
                self.add(key, recording)

    def store(self, key: Any, name: str) -> None:
        disk.store_bytes({name: pickle.dumps([replay.recording for replay in self.replays[key]])})
