"""Writes an Ascend folder: the kernels, the host program as JSON, the weights and a test case."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anyshape.backends.triton.codegen import routines_of
from anyshape.backends.triton.routines import Routine
from anyshape.backends.triton.source import preamble
from anyshape.dims import Atom, Call, Size, terms_of
from anyshape.errors import UnsupportedError
from anyshape.graph import Array, Module
from anyshape.host import program as host
from anyshape.runtime.abi import Status
from anyshape.runtime.image import Layout, Port
from anyshape.storage.encoding import bytes_of
from anyshape.target import Device

CHIPS = {  # as Huawei's compiler names one of each family
    "ascend910b": "Ascend910B2",
    "ascend910_93": "Ascend910_9391",
    "ascend950": "Ascend950PR_9589",
}
_SHIPPED = ("launcher.py", "self_check.py")
FILES = ("kernels.py", "program.json", "weights.npz", "check.npz", *_SHIPPED)
_TORCH_TYPES = {"i": "int", "u": "uint", "fp": "float", "bf": "bfloat"}


@dataclass(frozen=True)
class AscendImage:
    kernels: list[list[Routine]]
    description: dict[str, Any]  # the host program, for the launcher
    layout: Layout


class TorchOperator(NamedTuple):
    """An operator that the launcher registers, compiled for the `fixed` values of its arguments."""

    schema: str
    defaults: dict[str, Any]
    fixed: dict[str, Any]  # the other arguments are the module's inputs
    module: Module
    image: AscendImage


def build_image(program: host.Program, device: Device) -> AscendImage:
    layout = program.layout
    if layout.fallbacks:
        names = ", ".join(call.name for call in layout.fallbacks)
        raise UnsupportedError(f"there is no kernel for {names}, and an NPU has no fallback")
    kernels = routines_of(program, device)
    if any(re.search("tl.float64|fp64", routine.source) for own in kernels for routine in own):
        raise UnsupportedError("the model computes in float64, which an Ascend NPU lacks")
    description = {
        "chip": CHIPS[device.name],
        "cells": layout.cells,
        "persistent": list(layout.persistent.items()),
        "kept": [*layout.constants, *layout.persistent],
        "failures": [f"{report.origin}: {report.text}" for report in layout.failures],
        "init": list(_steps(program.init, program)),
        "main": list(_steps(program.main, program)),
    }
    return AscendImage(kernels, description, layout)


def write_folder(
    folder: Path,
    module: Module,
    image: AscendImage,
    operators: Sequence[TorchOperator],
    inputs: Sequence[Array],
    expected: Sequence[Array],
) -> int:
    """Returns the number of kernels."""
    names_by_source: dict[str, str] = {}
    weights: list[Array] = []

    def described(module: Module, image: AscendImage) -> dict[str, Any]:
        layout = image.layout
        constants, first = layout.constants | layout.init_constants, len(weights)
        weights.extend(map(_bytes, constants.values()))
        return image.description | {
            "kernels": [[_described(x, names_by_source) for x in own] for own in image.kernels],
            "weights": list(enumerate(constants, first)),
            "inputs": list(map(_port, module.input_names, layout.inputs)),
            "outputs": list(map(_port, module.output_names, layout.outputs)),
        }

    program = described(module, image)
    program["operators"] = [
        {"schema": x.schema, "defaults": x.defaults, "fixed": x.fixed}
        | described(x.module, x.image)
        for x in operators
    ]
    functions = [_function(source, name) for source, name in names_by_source.items()]
    (folder / "kernels.py").write_text("\n\n".join([preamble(for_gpu=False), *functions]))
    (folder / "program.json").write_text(json.dumps(program))
    _save(folder / "weights.npz", {str(number): x for number, x in enumerate(weights)})
    case: dict[str, Array] = {}
    for role, arrays in (("input", inputs), ("output", expected)):
        for number, array in enumerate(arrays):
            case[f"{role} {number}"] = _bytes(array)
            case[f"{role} {number} shape"] = np.array(array.shape, np.int64)
    _save(folder / "check.npz", case)
    for name in _SHIPPED:
        shutil.copyfile(Path(__file__).with_name("shipped") / name, folder / name)
    return len(functions)


def _bytes(array: Array) -> Array:
    return bytes_of(array).view(np.int8)


def _save(path: Path, arrays: dict[str, Any]) -> None:
    np.savez(path, **arrays)


def _port(name: str, port: Port) -> dict[str, Any]:
    return {"name": name, "dtype": port.dtype.name, "cell": port.cell, "sizes": port.size_cells}


def _function(source: str, name: str) -> str:
    return re.sub(
        r"def \w+\(", f"def {name}(", source.removeprefix(preamble(False)).lstrip(), count=1
    )


def _described(routine: Routine, names: dict[str, str]) -> dict[str, Any]:
    places: dict[Atom, int] = {symbol: n for n, symbol in enumerate(routine.sizes)}
    buffers = [kind for name, kind in routine.signature.items() if name.startswith("buffer")]
    return {
        "name": names.setdefault(routine.source, f"{routine.name}{len(names)}"),
        "signature": routine.signature,
        "dtypes": [re.sub(r"\*([a-z]+)", lambda m: _TORCH_TYPES[m[1]], kind) for kind in buffers],
        "programs": _size(routine.programs, places),
        "when": [_size(size, places) for size in routine.when],
    }


def _size(size: Size, cells: Mapping[Atom, int]) -> Any:
    def factor(atom: Atom) -> Any:
        if atom in cells:
            return ["cell", cells[atom]]
        assert isinstance(atom, Call)
        return [atom.function, *(_size(argument, cells) for argument in atom.args)]

    if isinstance(size, int):
        return size
    return ["sum", *(["product", number, *map(factor, atoms)] for atoms, number in terms_of(size))]


def _steps(steps: Sequence[host.Step], program: host.Program) -> Iterator[list[Any]]:
    for step in steps:
        match step:
            case host.Compute(cell, function, arguments, atoms):
                sizes = [_size(argument, atoms) for argument in arguments]
                yield ["set", cell, [function, *sizes] if function else sizes[0]]
            case host.Check(cell, status):
                yield ["check", cell, status - Status.FIRST_FAILURE]
            case host.Move(target, source):
                yield ["set", target, ["cell", source]]
            case host.Read(target, source, is_bool) if target != source:
                yield ["read", target, source, "int8" if is_bool else "int64"]
            case host.Reserve(slot, size):
                yield ["reserve", slot, size]
            case host.Append(slot, source, size, start):
                yield ["append", slot, source, size, 0 if start is None else ["cell", start]]
            case host.Swap(first, second):
                yield ["swap", first, second]
            case host.Plan(_, places, cells):
                sizes = [
                    p.size if isinstance(p.size, int) else ["cell", cells[p.size]] for p in places
                ]
                yield ["plan", [[p.cells, n, p.above] for p, n in zip(places, sizes, strict=True)]]
            case host.Launch(kernel, arguments):
                listing = program.kernels[kernel][1]
                first, end = len(listing.buffers), len(listing.buffers) + len(listing.sizes)
                failures = [status - Status.FIRST_FAILURE for status in arguments[end:]]
                yield ["launch", kernel, arguments[:first], arguments[first:end], failures]
            case host.Branch(test, then, otherwise):
                yield ["branch", test, [*_steps(then, program)], [*_steps(otherwise, program)]]
            case host.Repeat(counter, limit, go_on, body):
                yield ["repeat", counter, limit, go_on, [*_steps(body, program)]]
            case _:  # an input's cell has its memory already, and nobody watches init
                assert isinstance(step, host.Read | host.Progress), step
