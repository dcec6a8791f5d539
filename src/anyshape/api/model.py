"""A compiled model: it checks calls, and finds or compiles the program for each."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from anyshape import progress
from anyshape.api.boundary import Marshaller
from anyshape.api.cached import onnx_provider
from anyshape.api.provider import Origin, ProgramProvider
from anyshape.api.saved import SavedProvider, save
from anyshape.api.variants import Outline, TensorInfo, Variant, pinned_values
from anyshape.backends.base import Backend, Runnable
from anyshape.backends.selection import backend_for
from anyshape.compiler import Options
from anyshape.errors import ChangedFileError, Error, InputError, ModelError, UnsupportedError
from anyshape.frontends.source import NeedsValuesError, Source
from anyshape.runtime.executable import Executable
from anyshape.runtime.failures import AssumptionError
from anyshape.runtime.image import Array
from anyshape.runtime.random_numbers import RandomKeys
from anyshape.runtime.system import forks
from anyshape.storage.container import is_container

# Programs for values that decide a rank or an axis. Beyond this many, the oldest is dropped.
_MOST_VARIANTS = 64


@dataclass(frozen=True)
class Stats:
    compilations: int
    kernels: int  # launches in the first program's main
    fallbacks: list[str]  # the nodes that NumPy or PyTorch runs
    arena_bytes: int  # the most that one call has needed for intermediate tensors
    origin: Origin = "compiled"  # of the first program's code


@dataclass(frozen=True)
class _Compiled:
    executable: Runnable
    inputs: list[TensorInfo]
    outline: Outline
    origin: Origin


class Model:
    """Call it with arrays by name, by position or in one dict, from any number of threads."""

    def __init__(
        self, source: Any, target: str | Backend, threads: int, options: Options | None = None
    ) -> None:
        self._provider = provider = provider_of(source, target, options or Options())
        self._backend, self._options, self._threads = provider.backend, provider.options, threads
        self._backend.check_runs_here()
        interface = provider.interface
        self._declared = {info.name: info for info in interface.declared}
        self._optional, self._output_names = interface.optional, interface.output_names
        self._parts = self._declared  # what the programs take
        self._marshaller = Marshaller(interface.boundary) if interface.boundary else None
        if self._marshaller:
            self._declared = {x.name: x for x in self._marshaller.inputs(interface.declared)}
            self._output_names = self._marshaller.output_names
        self._required = [name for name in self._declared if name not in self._optional]
        self._pinned_names = provider.pinned_names
        self._programs: dict[Variant, _Compiled] = {}
        self._compiling = threading.Lock()
        self._compilations = 0
        self._has_warned = False
        self._first: _Compiled | None = None
        # Unless it depends on the values of inputs, this is the program for nearly every call.
        self._usual: _Compiled | None = None
        stored = provider.stored_variants()
        if stored and Variant() not in stored:
            self._program(stored[0])
        else:
            self._usual = self._program(Variant())

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an anyshape model or session holds native code, and cannot be pickled or deep-copied. "
            "Threads and forked children can share it. Another process opens the same source, "
            "from the cache, or a file that model.save has written"
        )

    def __copy__(self) -> Self:
        return self

    @property
    def _source(self) -> Source:
        return self._provider.source

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that `anyshape.load` opens, here or anywhere, now or in any release."""
        variants = dict.fromkeys([*self._programs.copy(), *self._provider.stored_variants()])
        with forks.held_off(), self._compiling:
            save(self._provider, path, list(variants), self._pinned_names)

    @property
    def inputs(self) -> list[TensorInfo]:
        """The inputs that a call must give. An input with an initializer may be given too."""
        return [self._declared[name] for name in self._required]

    @property
    def outputs(self) -> list[TensorInfo]:
        if self._first is None:
            raise Error(
                f"the outputs depend on the values of {_quoted(self._pinned_names)}: "
                "call the model first"
            )
        outputs = self._first.outline.outputs
        return self._marshaller.outputs(outputs) if self._marshaller else list(outputs)

    @property
    def constraints(self) -> list[str]:
        """What the operators require of the sizes, such as "seq <= 512"."""
        return list(self._first.outline.constraints) if self._first else []

    @property
    def stats(self) -> Stats:
        executables = [compiled.executable for compiled in list(self._programs.values())]
        fallbacks = dict.fromkeys(
            call.name
            for executable in executables
            for call in executable.fallbacks
            if not isinstance(call.function, RandomKeys)
        )
        arena_bytes = max((executable.arena_bytes for executable in executables), default=0)
        return Stats(
            self._compilations,
            self._first.outline.kernels if self._first else 0,
            list(fallbacks),
            arena_bytes,
            self._first.origin if self._first else "compiled",
        )

    def __call__(self, /, *arrays: Any, **named: Any) -> dict[str, Any]:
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
        return dict(zip(self._output_names, self._run(named), strict=False))

    def _run(self, feed: Mapping[str, Any]) -> list[Any]:
        if self._marshaller:
            return self._marshaller.run(self._run_on_tensors, feed)
        return self._run_on_tensors(feed)

    def _run_on_tensors(self, feed: Mapping[str, Any]) -> list[Array]:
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
                except AssumptionError as error:
                    return self._run_checked(self._checked(feed), error)
        return self._run_checked(self._checked(feed))

    def _run_dense(self, arrays: Sequence[Array], openmp: ctypes.CDLL | None) -> list[Array]:
        """For a CPU, and all inputs in order as the program takes them. `openmp` lends threads."""
        usual = self._usual and self._usual.executable
        assert isinstance(usual, Executable)
        try:
            # A fallback has OpenMP's threads to itself.
            return usual.run(arrays, None if usual.fallbacks else openmp)
        except AssumptionError as error:
            return self._run_checked(dict(zip(self._required, arrays, strict=True)), error)

    def _run_checked(
        self, arrays: Mapping[str, Array], broken: AssumptionError | None = None
    ) -> list[Array]:
        """`broken` is what the usual program has already refused."""
        variant, tried = Variant(overridden=self._optional.intersection(arrays)), set()
        if broken:
            variant = self._instead_of(variant, broken)
        while True:
            compiled = self._program_for(arrays, variant)
            try:
                return compiled.executable.run([arrays[info.name] for info in compiled.inputs])
            except AssumptionError as error:
                tried.add(variant)
                if (variant := self._instead_of(variant, error)) in tried:
                    raise InputError(f"{error}, and that changes within the call") from None

    def _program_for(self, arrays: Mapping[str, Array], variant: Variant) -> _Compiled:
        compiled = None
        while compiled is None:
            pinned = pinned_values({n: arrays[n] for n in self._pinned_names if n in arrays})
            try:
                compiled = self._program(variant._replace(pinned=pinned))
            except (UnsupportedError, ChangedFileError):
                raise
            except ModelError as error:
                if not (pinned or variant.ones):
                    raise
                given = [f"these values of {_quoted(self._pinned_names)}"] if pinned else []
                given += [f"{size} == 1" for size in sorted(variant.ones)]
                raise InputError(f"with {' and '.join(given)}: {error}") from None
        return compiled

    def _instead_of(self, variant: Variant, broken: AssumptionError) -> Variant:
        """The variant to try next, for a call that breaks an assumption of `variant`."""
        if broken.choice:
            return variant._replace(ones=variant.ones ^ {broken.choice})
        self._note_broken(broken)
        return Variant(general=True, overridden=variant.overridden)

    def _checked(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        if unknown := [name for name in feed if name not in self._parts]:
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
            name: self._backend.argument(name, given, *self._parts[name][1:])
            for name, given in feed.items()
        }

    def _note_broken(self, assumption: AssumptionError) -> None:
        """Warns or raises if the broken assumption is about names; no other concerns the caller."""
        if not assumption.is_about_names:
            return
        if self._options.strict:
            raise InputError(str(assumption)) from None
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{assumption}; compiling a second program that ignores the names", stacklevel=6
            )

    def _program(self, variant: Variant) -> _Compiled | None:
        """Returns None if it turns out that more inputs must be pinned."""
        if compiled := self._programs.get(variant):
            return compiled
        with forks.held_off(), self._compiling:
            if variant not in self._programs:
                try:
                    outline, image, origin = self._provider.program(variant)
                except NeedsValuesError as error:
                    assert not {name for name, _, _ in variant.pinned}.issuperset(error.names)
                    self._pinned_names = tuple(dict.fromkeys((*self._pinned_names, *error.names)))
                    return None
                inputs = [self._parts[name] for name in outline.inputs]
                with progress.stage("Packing the weights"):
                    executable = self._backend.load(image, self._threads)
                compiled = _Compiled(executable, inputs, outline, origin)
                if len(self._programs) == _MOST_VARIANTS:
                    del self._programs[next(key for key in self._programs if key != Variant())]
                self._programs[variant] = compiled
                self._first = self._first or compiled
                self._compilations += origin != "loaded"
            return self._programs[variant]


def provider_of(source: Any, target: str | Backend, options: Options) -> ProgramProvider:
    if isinstance(source, ProgramProvider):
        return source
    backend = target if isinstance(target, Backend) else backend_for(target)
    if isinstance(source, Source):
        return ProgramProvider(lambda: source, options, backend)
    if isinstance(source, str | os.PathLike) and is_container(source):
        if options.shapes or options.strict:
            raise Error(f"'{source}' is a saved model, so its shapes and strict are settled")
        saved = SavedProvider(source, backend)
        for name in ("skip_padding", "precision"):
            if getattr(options, name) not in (
                getattr(Options(), name),
                own := getattr(saved.options, name),
            ):
                raise Error(f"'{source}' is a saved model, so its {name} is settled: {own!r}")
        return saved
    return onnx_provider(source, options, backend)


def _is_dense(flags: Any) -> bool:
    return flags.c_contiguous and flags.aligned  # type: ignore[no-any-return]


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "no inputs"
