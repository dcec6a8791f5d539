"""The Ascend targets. They are written to a folder, from which triton-ascend runs them."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from anyshape.api.variants import Variant, convert
from anyshape.backends.triton.ascend.export import FILES, write_folder
from anyshape.compiler import host_program
from anyshape.errors import Error, UnsupportedError
from anyshape.frontends.source import NeedsValuesError
from anyshape.primitives import interpret
from anyshape.runtime.arguments import as_input
from anyshape.target import Device, building_for, driving
from anyshape.tiling.targets import Target

if TYPE_CHECKING:
    from anyshape.api.supply import Supply
    from anyshape.graph import Module
    from anyshape.host.program import Program


class AscendBackend:
    code_key = None

    def __init__(self, name: str) -> None:
        planned = Target.named(name)
        self.name, self.device = name, Device(name, planned.cores, planned.budget)
        self.target = driving(self.device)

    def lower(self, module: Module) -> Program:
        return host_program(module, self.target)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            f"the target '{self.name}' does not run in this process: write its kernels and their "
            f"launcher with `anyshape compile MODEL --target {self.name} -o FOLDER`"
        )

    check_runs_here = build = load = argument = _refuse


def export(supply: Supply, folder: Path, feed: Mapping[str, Any]) -> int:
    """`feed` is for the self-check. Returns the number of kernels."""
    backend = supply.backend
    assert isinstance(backend, AscendBackend)
    try:
        with building_for(backend.device):
            module = convert(supply.source, supply.options, Variant())
    except NeedsValuesError as error:
        raise UnsupportedError(
            f"the values of {', '.join(map(repr, error.names))} decide a rank or an axis, "
            "so the model cannot be compiled ahead of its calls"
        ) from None
    declared = {info.name: info for info in supply.interface.declared}
    inputs = [as_input(name, feed[name], *declared[name][1:]) for name in module.input_names]
    expected = interpret(module, inputs)
    # The folder is touched only once all of it has been made.
    with tempfile.TemporaryDirectory() as draft:
        program = backend.lower(module)
        count = write_folder(Path(draft), module, program, backend.device, inputs, expected)
        try:
            _check_free(folder)
            folder.mkdir(parents=True, exist_ok=True)
            for name in FILES:
                shutil.move(Path(draft, name), folder / name)
        except OSError as error:
            raise Error(f"cannot write to '{folder}': {error.strerror or error}") from error
    return count


def _check_free(folder: Path) -> None:
    """An earlier export may be replaced. Somebody else's `kernels.py` may not."""
    found = [name for name in FILES if (folder / name).exists()]
    if 0 < len(found) < len(FILES):
        raise Error(f"'{folder}' already has a {found[0]}: choose another folder")
