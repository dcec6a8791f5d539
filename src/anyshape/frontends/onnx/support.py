"""Finds all the operators of a model that cannot be converted, before any work is done."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import onnx

from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.onnx.functions import canonical_domain, opset_versions
from anyshape.frontends.onnx.ordering import subgraphs

if TYPE_CHECKING:
    from anyshape.frontends.onnx.scope import ModelContext


def check_support(model: ModelContext) -> None:
    newest = onnx.defs.onnx_opset_version()
    if model.opsets.get("", 0) > newest:
        raise UnsupportedError(
            f"the model uses opset {model.opsets['']}, but onnx {onnx.__version__} "
            f"defines operators only up to opset {newest}"
        )
    missing = sorted(set(_missing(model, model.proto.graph.node, model.opsets, {})))
    if missing:
        raise UnsupportedError(f"unsupported operators: {', '.join(missing)}")


def _missing(
    model: ModelContext,
    nodes: Iterable[onnx.NodeProto],
    opsets: Mapping[str, int],
    finished: dict[int, bool],
) -> Iterator[str]:
    for node in nodes:
        domain = canonical_domain(node.domain)
        if function := model.function_of(node):
            if finished.get(id(function)) is False:
                raise ModelError(f"the function '{function.name}' calls itself")
            if id(function) not in finished:
                finished[id(function)] = False
                inner = {**opsets, **opset_versions(function.opset_import)}
                yield from _missing(model, function.node, inner, finished)
                finished[id(function)] = True
        elif domain == "" and domain not in opsets:
            raise ModelError("the model does not say which opset it uses")
        elif not model.converter_of(node, opsets.get(domain, 1)):
            yield f"{domain}.{node.op_type}" if domain else f"{node.op_type} (opset {opsets['']})"
        for graph in subgraphs(node):
            yield from _missing(model, graph.node, opsets, finished)
