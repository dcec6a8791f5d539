"""`compile`, and the model that it returns."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anyshape.errors import Error, InputError, ModelError, UnsupportedError
from anyshape.runtime.arguments import as_input
from anyshape.runtime.executable import Executable
from anyshape.runtime.failures import AssumptionError
from anyshape.runtime.image import Array
from anyshape.runtime.pool import default_threads
from anyshape.target import resolve_target

if TYPE_CHECKING:
    from anyshape.dims import Size
    from anyshape.graph import Module
    from anyshape.host.program import Program

# Programs for values that decide a rank or an axis. Beyond this many, the oldest is dropped.
_MOST_VARIANTS = 64


class TensorInfo(NamedTuple):
    """A size is a number, or a Python expression over the names of the inputs' sizes."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Stats:
    compilations: int
    kernels: int  # launches in the first program's main
    fallbacks: list[str]  # the nodes that NumPy runs
    arena_bytes: int  # the most that one call has needed for intermediate tensors


class _Variant(NamedTuple):
    """What a program is compiled for. Nearly every model only ever needs `_Variant()`."""

    general: bool = False  # it assumes nothing, not even that axes of one name agree
    overridden: frozenset[str] = frozenset()
    pinned: tuple[tuple[str, tuple[int, ...], bytes], ...] = ()


@dataclass(frozen=True)
class _Compiled:
    executable: Executable
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    constraints: list[str]
    kernels: int
    number: int


def compile(
    source: Any,
    example_inputs: Any = None,
    *,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    strict: bool = False,
) -> Model:
    """Compiles an ONNX model once, for every shape that it accepts.

    `source` is a path, bytes, a `ModelProto` or "hf://owner/repo/file.onnx". ONNX models declare
    their inputs, so they need no `example_inputs`. `shapes` renames, fixes, bounds or frees the
    sizes of inputs. `strict` refuses a call in which axes of one name differ.
    """
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise Error(f"threads must be a positive integer or None, not {threads!r}")
    return Model(source, target, int(threads or default_threads()), shapes, strict)


class Model:
    """Call it with arrays by name, by position or in one dict, from any number of threads."""

    def __init__(
        self,
        source: Any,
        target: str,
        threads: int,
        shapes: Mapping[str, Sequence[int | str]] | None,
        strict: bool,
    ) -> None:
        from anyshape.frontends.onnx import OnnxSource

        self._target = resolve_target(target)
        if not self._target.runs_here:
            raise Error(f"this machine lacks instructions that the target '{target}' uses")
        self._source = OnnxSource(source)
        self._threads, self._shapes, self._strict = threads, shapes, strict
        self._declared = {
            name: _info(name, t.dtype, t.shape)
            for name, t in self._source.signature(shapes).items()
        }
        self._required = [
            name for name in self._declared if name not in self._source.optional_inputs
        ]
        self._pinned_names: tuple[str, ...] = ()
        self._programs: dict[_Variant, _Compiled] = {}
        self._compiling = threading.Lock()
        self._compilations = 0
        self._has_warned = False
        self._first: _Compiled | None = None
        # Unless it depends on the values of inputs, this is the program for nearly every call.
        self._usual = self._program(_Variant())

    @property
    def inputs(self) -> list[TensorInfo]:
        """Those that a call must give. An input with an initializer may be given too."""
        return [self._declared[name] for name in self._required]

    @property
    def outputs(self) -> list[TensorInfo]:
        if self._first is None:
            raise Error(
                f"the outputs depend on the values of {_quoted(self._pinned_names)}: "
                "call the model first"
            )
        return list(self._first.outputs)

    @property
    def constraints(self) -> list[str]:
        """What the operators require of the sizes, such as "seq <= 512"."""
        return list(self._first.constraints) if self._first else []

    @property
    def stats(self) -> Stats:
        executables = [compiled.executable for compiled in list(self._programs.values())]
        fallbacks = dict.fromkeys(
            call.name for executable in executables for call in executable.fallbacks
        )
        arena_bytes = max((executable.arena_bytes for executable in executables), default=0)
        return Stats(
            self._compilations,
            self._first.kernels if self._first else 0,
            list(fallbacks),
            arena_bytes,
        )

    def __call__(self, /, *arrays: Any, **named: Any) -> dict[str, Array]:
        if len(arrays) == 1 and not named and isinstance(arrays[0], Mapping):
            named = arrays[0]  # type: ignore[assignment]
        elif arrays:
            if len(arrays) > len(self._required):
                raise InputError(
                    f"the model takes {_quoted(self._required)}, not {len(arrays)} inputs"
                )
            if twice := [name for name in self._required[: len(arrays)] if name in named]:
                raise InputError(f"input {twice[0]!r} is given both by position and by name")
            named.update(zip(self._required, arrays, strict=False))
        return dict(zip(self._source.output_names, self._run(named), strict=False))

    def _run(self, feed: Mapping[str, Any]) -> list[Array]:
        usual = self._usual
        if usual is not None and len(feed) == len(usual.inputs):
            arrays = []
            for name, dtype, shape in usual.inputs:
                array = feed.get(name)
                if (
                    type(array) is not np.ndarray
                    or array.dtype != dtype
                    or array.ndim != len(shape)
                    or not _is_dense(array.flags)
                ):
                    break
                arrays.append(array)
            else:
                try:
                    return usual.executable.run(arrays)
                except AssumptionError:
                    pass
        return self._run_any(feed)

    def _run_any(self, feed: Mapping[str, Any]) -> list[Array]:
        arrays = self._checked(feed)
        general = False
        while True:
            pinned = tuple(
                (n, arrays[n].shape, arrays[n].tobytes()) for n in self._pinned_names if n in arrays
            )
            try:
                compiled = self._program(
                    _Variant(general, self._source.optional_inputs.intersection(arrays), pinned)
                )
            except ModelError as error:
                if not pinned or isinstance(error, UnsupportedError):
                    raise
                raise InputError(
                    f"with these values of {_quoted(self._pinned_names)}: {error}"
                ) from None
            try:
                if compiled is not None:
                    return compiled.executable.run([arrays[info.name] for info in compiled.inputs])
            except AssumptionError as error:
                if error.is_about_names:
                    self._complain(str(error))
                general = True

    def _checked(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        if unknown := [name for name in feed if name not in self._declared]:
            raise InputError(
                f"unknown input {_quoted(unknown)}: the model takes {_quoted(self._required)}"
            )
        if missing := [self._declared[name] for name in self._required if name not in feed]:
            listed = ", ".join(
                f"{name!r} ({dtype}[{', '.join(map(str, shape))}])"
                for name, dtype, shape in missing
            )
            raise InputError(f"missing input {listed}")
        return {
            name: as_input(name, given, *self._declared[name][1:]) for name, given in feed.items()
        }

    def _complain(self, message: str) -> None:
        if self._strict:
            raise InputError(message) from None
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{message}; compiling a second program that ignores the names", stacklevel=5
            )

    def _program(self, variant: _Variant) -> _Compiled | None:
        """None if it turns out that more inputs must be pinned."""
        if compiled := self._programs.get(variant):
            return compiled
        from anyshape.compiler import without_collections
        from anyshape.frontends.onnx import NeedsValuesError

        with self._compiling:
            if variant not in self._programs:
                try:
                    with without_collections():
                        compiled = self._compile(variant)
                except NeedsValuesError as error:
                    assert not {name for name, _, _ in variant.pinned}.issuperset(error.names)
                    self._pinned_names = tuple(dict.fromkeys((*self._pinned_names, *error.names)))
                    return None
                except RecursionError:
                    raise UnsupportedError(
                        "the model nests its subgraphs or its size arithmetic too deeply"
                    ) from None
                if len(self._programs) == _MOST_VARIANTS:
                    del self._programs[next(key for key in self._programs if key != _Variant())]
                self._programs[variant] = compiled
                self._first = self._first or compiled
                self._compilations += 1
            return self._programs[variant]

    def _compile(self, variant: _Variant) -> _Compiled:
        from anyshape.compiler import load_program

        pinned = {
            name: np.frombuffer(data, self._declared[name].dtype).reshape(shape)
            for name, shape, data in variant.pinned
        }
        convert = functools.partial(
            self._source.to_module,
            shapes=self._shapes,
            overridden=variant.overridden,
            pinned=pinned,
        )
        try:
            module = convert(general=variant.general)
        except ModelError as error:
            if variant.general or self._strict or isinstance(error, UnsupportedError):
                raise
            try:  # the names may be what makes the model impossible
                module = convert(general=True)
            except ModelError:
                raise error from None
        facts = module.graph.facts
        constraints = [str(condition) for condition in facts.constraints]
        outputs = [
            _info(name, value.dtype, [facts.simplify(size) for size in value.shape])
            for name, value in zip(module.output_names, module.graph.outputs, strict=True)
        ]
        inputs = [self._declared[name] for name in module.input_names]
        program = self._lower(module)
        return _Compiled(
            load_program(program, self._target, self._threads),
            inputs,
            outputs,
            constraints,
            program.launches,
            self._compilations,
        )

    def _lower(self, module: Module) -> Program:
        from anyshape.compiler import host_program

        return host_program(module, self._target)


def _is_dense(flags: Any) -> bool:
    return flags.c_contiguous and flags.aligned  # type: ignore[no-any-return]


def _info(name: str, dtype: np.dtype[Any], shape: Sequence[Size]) -> TensorInfo:
    return TensorInfo(
        name, dtype, tuple(size if isinstance(size, int) else str(size) for size in shape)
    )


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "no inputs"
