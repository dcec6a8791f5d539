"""Runs the model in this folder on an Ascend NPU. It needs torch, torch_npu and triton-ascend.

    from launcher import Model
    outputs = Model()(x=x)  # tensors by name

`program.json` lists the steps of the host program, over numbered cells that hold sizes or memory.
Those steps compute each call's tiling plans, and pass them to the kernels.
"""

import copy
import functools
import importlib
import importlib.util
import json
import math
import operator
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 512
_FUNCTIONS: dict[str, Any] = {
    "sum": lambda *terms: sum(terms),
    "product": lambda *factors: math.prod(factors),
    "floordiv": lambda a, b: b and operator.floordiv(a, b),
    "mod": lambda a, b: a % b if b else a,
    "min": min,
    "max": max,
    "bcast": lambda a, b: b if a == 1 else a,
    "if_zero": lambda test, a, b: a if test == 0 else b,
    "if_nonnegative": lambda test, a, b: a if test >= 0 else b,
}


def load_kernels(folder: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"kernels_{id(folder)}", folder / "kernels.py")
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def evaluate(size: Any, cells: Any) -> int:
    """A size is a number, `["cell", n]`, or a function's name with its arguments."""
    if isinstance(size, int):
        return size
    name, *arguments = size
    if name == "cell":
        return int(cells[arguments[0]])
    return int(_FUNCTIONS[name](*(evaluate(argument, cells) for argument in arguments)))


def _padded(size: int) -> int:
    """`size` rounded up, so that a block is never empty and can be viewed as any type."""
    return max(size + -size % _ALIGNMENT, _ALIGNMENT)


def _call_operator(name: str, variants: list["Model"], *given: Any) -> tuple[torch.Tensor, ...]:
    defaults = variants[0].program["defaults"]  # torch leaves off the last ones
    arguments = defaults | dict(zip(defaults, given, strict=False))
    passed = {key: torch.as_tensor(x) for key, x in arguments.items() if x is not None}
    for variant in variants:
        fixed, ports = variant.program["fixed"], variant.program["inputs"]
        kinds = {port["name"]: getattr(torch, port["dtype"]) for port in ports}
        if all(arguments[key] == x for key, x in fixed.items()) and all(
            key in passed and passed[key].dtype == kind for key, kind in kinds.items()
        ):
            return tuple(variant(**{key: passed[key] for key in kinds}).values())
    known = [
        {port["name"]: port["dtype"] for port in each.program["inputs"]} | each.program["fixed"]
        for each in variants
    ]
    raise ValueError(f"{name} was exported only for {' and '.join(map(str, known))}")


class Model:
    """The exported model."""

    def __init__(self, folder: Any = None, device: str = "npu") -> None:
        folder = Path(folder or Path(__file__).parent)
        if device.startswith("npu"):
            importlib.import_module("torch_npu")
        self.folder, self.device, self.kernels = folder, device, load_kernels(folder)
        self._load(json.loads((folder / "program.json").read_text()))

    def register_operators(self, namespace: str = "anyshape") -> None:
        """Makes each routing of the model `torch.ops.anyshape.moe_init_routing` on this device."""
        variants: dict[str, list[Model]] = {}
        for program in self.program["operators"]:
            variant = copy.copy(self)
            variant._load(program)
            variants.setdefault(program["schema"], []).append(variant)
        for schema, own in variants.items():
            name, bracket, rest = schema.partition("(")
            if not hasattr(getattr(torch.ops, namespace), name):  # anyshape itself defines it too
                torch.library.define(f"{namespace}::{name}", bracket + rest)
            run = functools.partial(_call_operator, name, own)
            torch.library.impl(f"{namespace}::{name}", self.device.partition(":")[0], run)

    def _load(self, program: dict[str, Any]) -> None:
        self.program = program
        cells: list[Any] = [0] * program["cells"]
        with np.load(self.folder / "weights.npz") as weights:
            for number, cell in program["weights"]:
                cells[cell] = self._copy(torch.from_numpy(weights[str(number)]))
        for cell, size in self.program["persistent"]:
            cells[cell] = self._allocate(size)
        self._run(self.program["init"], cells)
        kept = set(self.program["kept"])
        self._cells = [x if n in kept else 0 for n, x in enumerate(cells)]

    def __call__(self, /, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        cells, ports = list(self._cells), self.program["inputs"]
        if inputs.keys() != {port["name"] for port in ports}:
            raise ValueError(f"the inputs are {[port['name'] for port in ports]}, not {[*inputs]}")
        for port in ports:
            x, rank = inputs[port["name"]], len(port["sizes"])
            if x.dtype != getattr(torch, port["dtype"]) or x.ndim != rank:
                raise ValueError(f"input {port['name']!r} must be {port['dtype']} of rank {rank}")
            flat = x.to(self.device).contiguous().reshape(-1)
            cells[port["cell"]] = flat.view(torch.int8) if x.numel() else self._allocate(0)
            for cell, size in zip(port["sizes"], x.shape, strict=True):
                cells[cell] = size
        self._run(self.program["main"], cells)
        outputs = {}
        for port in self.program["outputs"]:
            shape = [cells[cell] for cell in port["sizes"]]
            flat = cells[port["cell"]].view(getattr(torch, port["dtype"]))
            outputs[port["name"]] = flat[: math.prod(shape)].reshape(shape)
        return outputs

    def launch(self, routine: dict[str, Any], programs: int, arguments: list[Any]) -> None:
        getattr(self.kernels, routine["name"])[(programs,)](*arguments)

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.empty(_padded(size), dtype=torch.int8, device=self.device)

    def _copy(self, data: torch.Tensor) -> torch.Tensor:
        block = self._allocate(len(data))
        block[: len(data)] = data
        return block

    def _run(self, steps: list[Any], cells: list[Any]) -> None:
        # For each failure, the limit plus one and the bad value. Each has a line of its own.
        shape = max(len(self.program["failures"]), 1), _ALIGNMENT // 8
        records = torch.zeros(shape, dtype=torch.int64, device=self.device)
        try:
            self._steps(steps, cells, records)
        finally:  # a kernel's failure came first, and may be the cause of any other
            for number, (limit, value) in enumerate(records[:, :2].tolist()):
                if limit:
                    text = self.program["failures"][number].replace("{value}", str(value))
                    raise ValueError(text.replace("{limit}", str(limit - 1)))

    def _steps(self, steps: list[Any], cells: list[Any], records: torch.Tensor) -> None:
        for step in steps:
            match step:
                case ["set", cell, size]:
                    cells[cell] = evaluate(size, cells)
                case ["check", cell, failure]:
                    if not cells[cell]:
                        raise ValueError(self.program["failures"][failure])
                case ["read", cell, source, dtype]:
                    kind = getattr(torch, dtype)
                    cells[cell] = int(cells[source][: kind.itemsize].view(kind).item())
                case ["reserve", cell, size]:
                    cells[cell] = self._allocate(cells[size])
                case ["append", cell, source, size, start]:
                    used = evaluate(start, cells)
                    before = [cells[cell][:used]] if used else []
                    parts = [*before, cells[source][: cells[size]]] if cells[size] else before
                    cells[cell] = self._copy(torch.cat(parts)) if parts else self._allocate(0)
                case ["swap", first, second]:
                    cells[first], cells[second] = cells[second], cells[first]
                case ["plan", places]:
                    self._plan(places, cells)
                case ["launch", kernel, buffers, sizes, failures]:
                    given = [cells[n] for n in buffers], [cells[n] for n in sizes]
                    self._launch(kernel, *given, [records[n] for n in failures])
                case ["branch", test, then, otherwise]:
                    self._steps(then if cells[test] else otherwise, cells, records)
                case ["repeat", counter, limit, go_on, body]:
                    cells[counter], cells[go_on] = 0, 1
                    while cells[counter] < cells[limit] and cells[go_on]:
                        self._steps(body, cells, records)
                        cells[counter] += 1
                case _:
                    raise ValueError(f"unknown step {step}")

    def _plan(self, places: list[Any], cells: list[Any]) -> None:
        """Lays out an arena: a place starts where the highest of the places below it ends."""
        spans: list[tuple[int, int]] = []
        for _, size, below in places:
            start = max((spans[other][1] for other in below), default=0)
            spans.append((start, start + _padded(evaluate(size, cells))))
        arena = self._allocate(max(end for _, end in spans))
        for (sharing, _, _), (start, end) in zip(places, spans, strict=True):
            for cell in sharing:
                cells[cell] = arena[start:end]

    def _launch(
        self, kernel: int, buffers: list[Any], sizes: list[int], records: list[Any]
    ) -> None:
        for routine in self.program["kernels"][kernel]:
            programs = evaluate(routine["programs"], sizes)
            if programs > 0 and all(evaluate(size, sizes) >= 0 for size in routine["when"]):
                typed = [
                    # An empty result of a loop or a branch has no memory yet.
                    (buffer if torch.is_tensor(buffer) else self._allocate(0)).view(
                        getattr(torch, dtype)
                    )
                    for buffer, dtype in zip(buffers, routine["dtypes"], strict=True)
                ]
                self.launch(routine, programs, [*typed, *sizes, *records])
