"""What `enable_profiling` records: whole calls, since fused kernels are not onnxruntime's nodes."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MOST_EVENTS = 1_000_000


class Profile:
    def __init__(self, prefix: str) -> None:
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{id(self):x}.json"
        self._start = time.perf_counter_ns()
        self._calls: list[tuple[int, int, int]] = []  # the thread, the start and the end

    def timing(self, run: Callable[[Any], list[Any]]) -> Callable[[Any], list[Any]]:
        def timed(feed: Any) -> list[Any]:
            began = time.perf_counter_ns()
            results = run(feed)
            if len(self._calls) < _MOST_EVENTS:
                self._calls.append((threading.get_native_id(), began, time.perf_counter_ns()))
            return results

        return timed

    def write(self) -> str:
        """Returns the path of a Chrome trace, whose times are microseconds."""
        common = {"cat": "Session", "name": "model_run", "ph": "X", "pid": os.getpid(), "args": {}}
        events = [
            common | {"tid": tid, "ts": (began - self._start) // 1000, "dur": (end - began) // 1000}
            for tid, began, end in self._calls
        ]
        Path(self._path).write_text(json.dumps(events), "utf-8")
        return self._path
