"""The package `onnxruntime`, made in memory for a process that has none."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from anyshape import peer_options
from anyshape.runtime.dtypes import dtype_named
from anyshape.session.description import ELEMENT_NAMES

_PACKAGE = "onnxruntime"
_VERSION = "1.32.0"  # whose interface is followed; clients compare it with the oldest they support
_ERRORS = (
    "EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf",
    "ModelLoaded", "NoModel", "NoSuchFile", "NotImplemented", "RuntimeException",
)  # fmt: skip


def install(names: Mapping[str, Any]) -> None:
    errors = {name: type(name, (Exception,), {"__module__": peer_options.PEER}) for name in _ERRORS}
    contents: dict[str, Mapping[str, Any]] = {
        _PACKAGE: {**names, "__version__": _VERSION},
        f"{_PACKAGE}.capi": {},
        peer_options.PEER: {**names, **errors},
        f"{_PACKAGE}.capi._pybind_state": {**names, **errors},
        f"{_PACKAGE}.capi.onnxruntime_inference_collection": names,
        f"{_PACKAGE}.transformers": {},
        f"{_PACKAGE}.transformers.io_binding_helper": {"TypeHelper": TypeHelper},
    }
    for name, members in contents.items():
        module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(members)
        sys.modules[name] = module
        if parent := name.rpartition(".")[0]:
            setattr(sys.modules[parent], name.rpartition(".")[2], module)
    sys.meta_path.append(_Metadata())


class TypeHelper:
    """The part of onnxruntime's tools that optimum needs to run a model."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return dtype_named(_dtype_name(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(importlib.import_module("torch"), _dtype_name(ort_type))


def _dtype_name(ort_type: str) -> str:
    element = ort_type.removeprefix("tensor(").removesuffix(")")
    return next((name for name, known in ELEMENT_NAMES.items() if known == element), element)


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {_PACKAGE}\nVersion: {_VERSION}\n"
        return {"METADATA": metadata, "top_level.txt": _PACKAGE}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Metadata(importlib.metadata.DistributionFinder):
    """Without it, clients say that onnxruntime is missing, or run pip to get it."""

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if (getattr(context, "name", None) or _PACKAGE).lower() == _PACKAGE:
            yield _Distribution()
