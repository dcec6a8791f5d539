"""`InferenceSession`."""

from __future__ import annotations

import functools
import os
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from anyshape import peer_options
from anyshape.api.entry import compile_flat
from anyshape.compiler import Options
from anyshape.errors import Error, InputError
from anyshape.runtime.callbacks import stop_check
from anyshape.runtime.system.cores import default_threads
from anyshape.session import switches
from anyshape.session.binding import IOBinding
from anyshape.session.description import ModelMetadata, NodeArg, node_arg
from anyshape.session.errors import catchable
from anyshape.session.options import (
    RunOptions,
    SessionOptions,
    as_own,
    overridden_shapes,
    with_given_weights,
)
from anyshape.session.profile import Profile
from anyshape.session.providers import Provider, first_available
from anyshape.session.values import OrtValue, plain

_WARNINGS = {
    "enable_profiling": "enable_profiling records only whole calls: use `anyshape explain`",
    "optimized_model_filepath": (
        "anyshape ignores the option optimized_model_filepath: use `anyshape compile`"
    ),
}


class _Itself:
    """An attribute that is its own object. Storing that would delay freeing the weights."""

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        return instance


class InferenceSession:
    """Clients also read `_model_path`, `_providers`, `_provider_options` and `_sess`."""

    _precision = "full"  # unless the options ask for a lower one
    _sess = _Itself()

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,  # such as disabled_optimizers, which name parts of onnxruntime
    ) -> None:
        self._sess_options = options = sess_options or SessionOptions()
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        for name, message in _WARNINGS.items():
            if getattr(options, name):
                warnings.warn(message, stacklevel=2)
        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        try:
            own = as_own(options)
            source = with_given_weights(path_or_bytes, own)
            precision = self._precision if own.precision == "full" else own.precision
            shapes = overridden_shapes(source, own) or None
            self._options = Options.of(shapes, False, precision=precision)
        except Error as error:
            raise catchable(error) from error.__cause__
        self._threads = max(options.intra_op_num_threads, 0) or None
        self._has_given_weights = source is not path_or_bytes
        self._open(source, first_available(providers, provider_options))

    def _open(self, source: Any, provider: Provider) -> None:
        target = provider.target()
        try:
            model = compile_flat(source, target, self._threads, self._options)
            switches.check_seeds(model)
        except Error as error:
            raise catchable(error) from error.__cause__
        self._model, self._provider = model, provider
        self._run = self._profile.timing(model._run) if self._profile else model._run
        self._positions = {name: i for i, name in enumerate(model._output_names)}
        self._provider_options = provider.options()
        self._providers = list(self._provider_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Runs the model, and returns the outputs that are named, or all of them."""
        try:
            if not hasattr(input_feed, "items"):
                kind = type(input_feed).__name__
                raise InputError(f"input_feed must map names to arrays, not be a {kind}")
            for name in output_names or ():
                if name not in self._positions:
                    known = ", ".join(map(repr, self._positions))
                    raise InputError(f"unknown output {name!r}: the model gives {known}")
            for given in input_feed.values():
                if type(given) is not np.ndarray:
                    input_feed = {name: plain(each) for name, each in input_feed.items()}
                    break
            if run_options is None:
                results = self._run(input_feed)
            else:
                results = self._run_stoppably(run_options, input_feed)
        except Error as error:
            raise catchable(error) from error.__cause__
        return [results[self._positions[n]] for n in output_names] if output_names else results

    def _run_stoppably(self, options: Any, feed: Mapping[str, Any]) -> list[Any]:
        def check() -> None:
            if options.terminate:
                raise InputError("the call is stopped, since run_options.terminate is set")

        if not isinstance(options, RunOptions):
            for method, arguments in peer_options.calls_on(options):
                getattr(RunOptions(), method)(*arguments)
        check()
        token = stop_check.set(check)
        try:
            return self._run(feed)
        finally:
            stop_check.reset(token)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(outputs, user_data, error)`."""
        names, feed = list(output_names or ()), dict(input_feed)

        def work() -> None:
            try:
                outputs, failure = self.run(names, feed, run_options), ""
            except Exception as error:
                outputs, failure = [], str(error) or type(error).__name__
            try:
                callback(outputs, user_data, failure)
            except Exception:  # nobody reads the future that would hold it
                traceback.print_exc()

        _background(os.getpid()).submit(work)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding._run(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return [node_arg(self._model, "inputs", info.name, info) for info in self._model.inputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        declared, optional = self._model._declared, self._model._optional
        return [node_arg(self._model, "inputs", n, declared[n]) for n in declared if n in optional]

    def get_outputs(self) -> list[NodeArg]:
        model = self._model
        derived = {info.name: info for info in model.outputs} if model._first else {}
        return [node_arg(model, "outputs", n, derived.get(n)) for n in model._output_names]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**self._model._provider.interface.description.get("metadata", {}))

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider.options()

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        if (provider := first_available(providers, provider_options)) != self._provider:
            is_plain = self._model_path and not self._has_given_weights
            self._open(self._model_path if is_plain else self._model._source, provider)

    def disable_fallback(self) -> None:
        """A session never changes its provider by itself, so there is nothing to turn off."""

    def enable_fallback(self) -> None:
        """Has no effect."""

    def end_profiling(self) -> str:
        """Writes the profile and returns its path, which is empty if there is none."""
        profile, self._profile, self._run = self._profile, None, self._model._run
        return profile.write() if profile else ""


@functools.cache
def _background(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(default_threads(), "anyshape-run-async")
