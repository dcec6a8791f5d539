"""The compiler driver: the one place that takes a module through every stage, and its options."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from anyshape import progress
from anyshape.errors import ModelError, UnsupportedError, refusing_excess
from anyshape.runtime.system import forks

if TYPE_CHECKING:
    from anyshape.backends.base import Backend
    from anyshape.frontends.source import ShapesOption
    from anyshape.graph import Graph, Module
    from anyshape.passes.precision.lowering import Probe
    from anyshape.target import TargetMachine
    from anyshape.tiling.targets import Target

PRECISIONS = ("full", "half", "int8", "int4")

# Is called with each stage's name and result: a `Module` up to the last pass, then a
# `FusedModule`, a host `Program`, and the back end's image.
Observer: TypeAlias = Callable[[str, Any], None]


@dataclasses.dataclass(frozen=True)
class Options:
    """What a compilation depends on besides the model and the target."""

    shapes: ShapesOption | None = None
    strict: bool = False
    skip_padding: str | None = None  # the mask whose padded rows are zeros in the outputs
    precision: str = "full"
    probe: Probe | None = None  # sees each layer that a lower precision rounds
    tiling: Target | None = None  # the machine that kit operators plan for, if not the target
    check_bounds: bool = False  # kit kernels check every access to memory
    profile: bool = False  # main times each launch

    @classmethod
    def of(
        cls, shapes: Any, strict: Any, skip_padding: Any = None, precision: Any = "full"
    ) -> Options:
        """Copies a user's options as plain data. The front end refuses whatever is malformed."""
        if isinstance(shapes, Mapping):
            shapes = {name: _plain_shape(shape) for name, shape in shapes.items()}
        if not isinstance(skip_padding, str | None):
            raise ModelError(f"skip_padding is the name of an input, not {skip_padding!r}")
        return cls(shapes, bool(strict), skip_padding, checked_precision(precision))


def checked_precision(precision: Any) -> str:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ModelError(
            f"precision is one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}"
        )
    return precision


def compile_module(
    module: Module,
    backend: Backend,
    options: Options | None = None,
    *,
    observer: Observer | None = None,
    until: str = "codegen",
) -> Any:
    """Runs the stages up to and including `until`, and returns what that stage made.

    By default that is the image, which `backend.load` takes.
    """
    result: Any = module
    with without_collections(), refusing_excess():
        for name, run in stages(backend, options or Options()).items():
            with progress.stage(f"Compiling: {name}"):
                result = run(result)
            if observer:
                observer(name, result)
            if name == until:
                return result
    raise ValueError(f"there is no stage {until!r}")


def stages(backend: Backend, options: Options) -> dict[str, Callable[[Any], Any]]:
    """Returns every stage by name, in order. Each takes the result of the one before it."""
    # Stored code runs without the compiler, so nothing is imported before it is needed.
    from anyshape.fusion.fuser import fuse
    from anyshape.host.lowering import lower_to_host
    from anyshape.host.profiling import add_timers

    target = backend.target
    return {
        "imported": lambda module: module,
        **{name: partial(_run_pass, run) for name, run in graph_passes(target, options).items()},
        "fusion": partial(fuse, target=target),
        "host": partial(lower_to_host, target=target),
        **({"timers": add_timers} if options.profile else {}),
        "codegen": backend.generate,
    }


def graph_passes(target: TargetMachine, options: Options) -> dict[str, Callable[[Graph], Graph]]:
    from anyshape.passes.algorithms import choose_algorithms
    from anyshape.passes.block_matmul import select_block_matmuls
    from anyshape.passes.channels_first import keep_channels_first
    from anyshape.passes.column_sums import split_column_sums
    from anyshape.passes.half_matmul import narrow_matmuls
    from anyshape.passes.int8_matmul import use_int8_matmuls
    from anyshape.passes.logsumexp import stabilize_logsumexp
    from anyshape.passes.lower_operators import lower_operators
    from anyshape.passes.masked_keys import skip_masked_keys
    from anyshape.passes.merge_matmuls import merge_matmuls
    from anyshape.passes.one_hot import gather_one_hot_rows
    from anyshape.passes.output_copies import copy_aliased_outputs
    from anyshape.passes.padding.packing import skip_padding
    from anyshape.passes.precision.device import round_to_float16
    from anyshape.passes.precision.lowering import lower_precision
    from anyshape.passes.reciprocals import use_reciprocals
    from anyshape.passes.requantization import simplify_requantization
    from anyshape.passes.simplify import simplify
    from anyshape.passes.sink_views import sink_views
    from anyshape.passes.slice_pushdown import push_down_slices
    from anyshape.passes.split_matmuls import split_long_matmuls
    from anyshape.passes.split_reductions import split_long_reductions
    from anyshape.passes.weight_packing import pack_weights
    from anyshape.passes.widen_accumulators import widen_accumulators
    from anyshape.passes.winograd import use_winograd
    from anyshape.tiling.targets import KernelTarget

    if target.device and options.precision not in ("full", "half"):
        raise UnsupportedError(
            f"precision {options.precision!r} is only for CPUs: a device takes 'full' or 'half'"
        )
    rounds = options.precision != "full"
    cpu, device = target.device is None, target.device is not None
    gpu = target.device is not None and target.device.is_gpu
    kernel_target = KernelTarget.of(target, options.tiling, options.check_bounds)
    rounding = partial(
        lower_precision, target=target, precision=options.precision, probe=options.probe
    )
    table: list[tuple[str, bool, Callable[[Graph], Graph]]] = [
        ("lower-operators", True, partial(lower_operators, target=kernel_target)),
        ("choose-algorithms", True, partial(choose_algorithms, target=target)),
        ("simplify", True, simplify),
        ("stabilize-logsumexp", True, stabilize_logsumexp),
        ("gather-one-hot", True, gather_one_hot_rows),
        ("int8-matmuls", cpu or gpu, partial(use_int8_matmuls, target=target)),
        ("requantize", True, simplify_requantization),
        ("round-to-float16", device and rounds, round_to_float16),
        ("half-matmuls", device, narrow_matmuls),
        ("use-reciprocals", True, use_reciprocals),
        ("push-down-slices", True, push_down_slices),
        ("split-matmuls", cpu, split_long_matmuls),
        ("sink-views", True, sink_views),
        ("keep-channels-first", cpu, keep_channels_first),
        ("merge-matmuls", True, merge_matmuls),
        ("skip-padding", cpu, skip_padding),
        ("skip-masked-keys", cpu or gpu, partial(skip_masked_keys, on_gpu=gpu)),
        ("split-column-sums", cpu, split_column_sums),
        ("lower-precision", cpu and rounds, rounding),
        ("winograd", cpu, use_winograd),
        ("pack-weights", cpu, partial(pack_weights, target=target)),
        ("split-reductions", device, split_long_reductions),
        ("widen-accumulators", True, partial(widen_accumulators, target=target)),
        ("block-matmuls", device, partial(select_block_matmuls, on_gpu=gpu)),
        ("copy-outputs", True, copy_aliased_outputs),
    ]
    return {name: run for name, applies, run in table if applies}


def _run_pass(run: Callable[[Graph], Graph], module: Module) -> Module:
    from anyshape.graph import verify_graph

    graph = run(module.graph)
    if graph is not module.graph:
        verify_graph(graph)
    return dataclasses.replace(module, graph=graph)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the garbage collector, since most objects of a compilation live to its end."""
    was_enabled = gc.isenabled()
    with forks.held_off():  # or the child would never collect again
        try:
            if was_enabled:
                gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


def _plain_shape(shape: Any) -> Any:
    def plain_size(size: Any) -> Any:
        with contextlib.suppress(TypeError):
            return operator.index(size)
        return size

    shape = shape.tolist() if isinstance(shape, np.ndarray) else shape
    is_listed = isinstance(shape, Sequence) and not isinstance(shape, str)
    return list(map(plain_size, shape)) if is_listed else shape
