"""Exports a model for an Ascend target, with a case for its self-check."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anyshape.api.variants import Variant
from anyshape.backends.triton.ascend.export import FILES, TorchOperator, write_folder
from anyshape.compiler import Options, compile_module
from anyshape.errors import Error, InputError, UnsupportedError
from anyshape.frontends.source import NeedsValuesError
from anyshape.graph import Graph
from anyshape.kit import direct
from anyshape.kit.torch_schema import schema_of
from anyshape.ops import moe_init_routing
from anyshape.primitives import BrokenAssumptionError, interpret
from anyshape.primitives.control import OperatorCall
from anyshape.runtime.arguments import as_input

if TYPE_CHECKING:
    from anyshape.api.provider import ProgramProvider


def export(provider: ProgramProvider, folder: Path, feed: Mapping[str, Any]) -> int:
    """`feed` is for the self-check. Returns the number of kernels."""
    try:
        module = provider.module(Variant())
    except NeedsValuesError as error:
        raise UnsupportedError(
            f"the values of {', '.join(map(repr, error.names))} decide a rank or an axis, "
            "so the model cannot be compiled ahead of its calls"
        ) from None
    declared = {info.name: info for info in provider.interface.declared}
    inputs = [as_input(name, feed[name], *declared[name][1:]) for name in module.input_names]
    try:
        expected = interpret(module, inputs)
    except BrokenAssumptionError as error:
        raise InputError(f"the self-check's inputs need a program of their own: {error}") from None
    image = compile_module(module, provider.backend, provider.options)
    signatures = dict.fromkeys(_routings(module.graph))
    operators = [_routing_operator(signature, provider) for signature in signatures]
    # The folder is touched only once all of it has been made.
    with tempfile.TemporaryDirectory() as draft:
        kernels = write_folder(Path(draft), module, image, operators, inputs, expected)
        try:
            _check_free(folder)
            folder.mkdir(parents=True, exist_ok=True)
            for name in FILES:
                shutil.move(Path(draft, name), folder / name)
        except OSError as error:
            raise Error(f"cannot write to '{folder}': {error.strerror or error}") from error
    return kernels


def _routings(graph: Graph) -> Iterator[direct.Signature]:
    for node in graph.nodes:
        if isinstance(node.op, OperatorCall) and node.op.call[0] is moe_init_routing.definition:
            yield direct.signature_of(*node.op.call)
        for region in node.op.regions:
            yield from _routings(region)


def _routing_operator(signature: direct.Signature, provider: ProgramProvider) -> TorchOperator:
    definition = moe_init_routing.definition
    module = direct.module_for(definition, signature)
    names = [parameter.name for parameter in definition.parameters()]
    return TorchOperator(
        schema_of(definition),
        dict(zip(names, definition.defaults(), strict=True)),
        {n: x for n, x in zip(names, signature, strict=True) if n not in module.input_names},
        module,
        compile_module(module, provider.backend, Options()),
    )


def _check_free(folder: Path) -> None:
    """An earlier export may be replaced. Somebody else's `kernels.py` may not."""
    found = [name for name in FILES if (folder / name).exists()]
    if 0 < len(found) < len(FILES):
        raise Error(f"'{folder}' already has a {found[0]}: choose another folder")
