"""CUDA graphs, and the cache of call plans for input shapes that repeat."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from anyshape.runtime.cuda.abi import GraphCell
from anyshape.runtime.cuda.driver import Gpu

MOST_SHAPES = 256
# A graph costs several calls to build, and launching it as much as launching two kernels.
_CALLS_BEFORE_A_GRAPH = 2
_FEWEST_LAUNCHES = 3


class Graph:
    """A CUDA graph: a chain of kernel nodes, built from launch records without stream capture."""

    def __init__(self, gpu: Gpu, launches: int, record_cells: int) -> None:
        self._gpu = gpu
        self._nodes = (ctypes.c_int64 * launches)()
        self._records = (ctypes.c_int64 * (launches * record_cells))()
        self._cells = (ctypes.c_int64 * GraphCell.END)()
        self._cells[GraphCell.NODES] = ctypes.addressof(self._nodes)
        self._cells[GraphCell.RECORDS] = ctypes.addressof(self._records)
        self.address = ctypes.addressof(self._cells)

    def build(self, add_nodes: Callable[[int], None], modules: object) -> None:
        """The driver lets a launch that is under way finish before it destroys the graph."""
        gpu, cells = self._gpu, self._cells
        with gpu.current() as driver:
            graph = cells[GraphCell.GRAPH] = driver.result("cuGraphCreate", 0)
            gpu.release_with(self, "cuGraphDestroy", graph, keeps=modules)
            add_nodes(self.address)
            executable = driver.result("cuGraphInstantiateWithFlags", graph, 0)
            gpu.release_with(self, "cuGraphExecDestroy", executable, keeps=modules)
        cells[GraphCell.EXECUTABLE] = executable


class CallPlan:
    """What calls with the same shapes reuse: their outputs' allocators, and a CUDA graph.

    `outputs` has the slot of each result that the caller keeps, and a function to make it.
    """

    def __init__(self, outputs: Sequence[tuple[int, Callable[[], Any]]], launches: int) -> None:
        self.outputs, self.launches, self.calls = outputs, launches, 1
        self.graph: Graph | None = None

    def is_hot(self) -> bool:
        """Counts a call, and returns whether a CUDA graph is now worth building."""
        self.calls += 1
        return self.calls > _CALLS_BEFORE_A_GRAPH and self.launches >= _FEWEST_LAUNCHES


class PlanCache(dict[Hashable, CallPlan]):
    """An LRU cache of call plans. The least recently used comes first, and is evicted first."""

    def recall(self, key: Hashable) -> CallPlan | None:
        if (plan := self.pop(key, None)) is not None:
            self[key] = plan
        return plan

    def remember(self, key: Hashable, plan: CallPlan) -> None:
        if len(self) >= MOST_SHAPES:
            del self[next(iter(self))]
        self[key] = plan
