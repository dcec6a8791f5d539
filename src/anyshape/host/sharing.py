"""Decides which kernels share their code, and what each launch then passes to it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anyshape.dims import Size
from anyshape.fusion.fuser import Fused, FusedGraph
from anyshape.loops import Buffer, Failure, Kernel, LoopKernel, MatmulKernel
from anyshape.loops.generalization import generalized, pattern_of
from anyshape.loops.listing import Listing, listing_of
from anyshape.loops.terms import Reduce, walk

_FEWEST_CHANNELS = 16  # smaller numbers are taps and strides, for which code is specialised


class Instance(NamedTuple):
    """The code that serves a kernel, and that kernel's arguments in the order of the listing."""

    code: Kernel
    listing: Listing
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    failures: tuple[Failure, ...]

    @staticmethod
    def of(kernel: Kernel) -> Instance:
        own = listing_of(kernel)
        return Instance(kernel, own, own.buffers, tuple(x.size for x in own.sizes), own.failures)


def generalize_similar(fused: FusedGraph) -> dict[int, tuple[Kernel, Instance]]:
    """By their identity, the kernels that could share code with others of other channel counts."""
    families: dict[str, list[Instance]] = {}
    for kernel, *freedom in {id(each[0]): each for each in _patterns(fused)}.values():
        families.setdefault(pattern_of(kernel, *freedom), []).append(Instance.of(kernel))
    return {
        id(own.code): (own.code, shared)
        for family in families.values()
        for own, shared in zip(family, _share(family), strict=True)
    }


def _patterns(fused: FusedGraph) -> Iterator[tuple[Kernel, int, int]]:
    """The kernels that may be generalized, with the arguments for `pattern_of`."""
    for region in fused.regions.values():
        yield from _patterns(region)
    for step in fused.steps:
        if isinstance(step, Fused):
            match kernel := step.kernel:
                case LoopKernel(nests=[_]) if step.roots[0].is_static:
                    yield kernel, 2, 1
                case LoopKernel(nests=[_]) if not _reduces(kernel):
                    yield kernel, _FEWEST_CHANNELS, _FEWEST_CHANNELS
                case MatmulKernel(lines=None):
                    yield kernel, _FEWEST_CHANNELS, 1


def _reduces(kernel: Kernel) -> bool:
    """Such a loop, a depthwise convolution for one, is up to 10% faster with constant strides."""
    return any(isinstance(term, Reduce) for term in walk(kernel.stores))


def _share(family: list[Instance]) -> list[Instance]:
    if len({each.listing.text for each in family}) == 1:
        return family
    code, values = generalized([each.code for each in family])
    listing, first = listing_of(code), family[0]

    def instance(number: int, own: Instance) -> Instance:
        buffers = dict(zip(first.buffers, own.buffers, strict=True))
        failures = dict(zip(first.failures, own.failures, strict=True))
        sizes = dict(zip(first.listing.sizes, own.sizes, strict=True))
        sizes |= {symbol: numbers[number] for symbol, numbers in values.items()}
        return Instance(
            code,
            listing,
            tuple(buffers[x] for x in listing.buffers),
            tuple(sizes[x] for x in listing.sizes),
            tuple(failures[x] for x in listing.failures),
        )

    return [instance(number, own) for number, own in enumerate(family)]
