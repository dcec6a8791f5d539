"""Lowerings of convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anyshape import dims
from anyshape.dims import Size, le, product
from anyshape.frontends.aten.calls import Call, lowers
from anyshape.frontends.layers import convolution, pooling
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.windows import Sliding, channels_first, channels_last, patches
from anyshape.graph import Value
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import replaced

_RANKS = (1, 2, 3)


def _rank(c: Call) -> int:
    return next(int(letter) for letter in c.op if letter.isdigit())


def _each(numbers: Sequence[Any], rank: int) -> list[Any]:
    return list(numbers) * rank if len(numbers) == 1 else list(numbers)


def _windows(
    lengths: Sequence[Size],
    kernel: Sequence[Size],
    strides: Sequence[int],
    pads: Sequence[Size],
    dilations: Sequence[int] = (1,),
) -> list[Sliding]:
    columns = (kernel, strides or kernel, dilations, pads, pads)
    rows = zip(lengths, *(_each(column, len(lengths)) for column in columns), strict=True)
    return [Sliding(*row) for row in rows]


def _batched(c: Call, x: Value, rank: int) -> Value:
    """Adds the batch axis, which torch lets an image omit."""
    return c.b.unsqueeze(x, range(rank + 2 - x.rank))


def _like(c: Call, y: Value, x: Value) -> Value:
    return c.b.squeeze(y, range(y.rank - x.rank))


@lowers("convolution")
def convolve(
    c: Call,
    x: Value,
    weights: Value,
    bias: Value | None,
    strides: Sequence[int],
    pads: Sequence[Size] | str,
    dilations: Sequence[int],
    is_transposed: bool,
    extras: Sequence[Size],
    groups: int,
) -> Value:
    b, rank = c.b, weights.rank - 2
    image, kernel = _batched(c, x, rank), b.shape_of(weights)[2:]
    windows = _windows(
        image.shape[2:], kernel, strides, [0] if isinstance(pads, str) else pads, dilations
    )
    if pads == "same":
        halves = [dims.floordiv(w.span - 1, 2) for w in windows]
        windows = [
            replace(w, before=h, after=w.span - 1 - h) for w, h in zip(windows, halves, strict=True)
        ]
    if is_transposed:
        crops = [
            (w.before, (w.length - 1) * w.stride + w.span + extra - 2 * w.before)
            for w, extra in zip(windows, _each(extras, rank), strict=True)
        ]
        y = convolution.convolve_transposed(
            b, image, weights, groups, _each(strides, rank), _each(dilations, rank), crops
        )
    else:
        y = convolution.apply_filters(
            b, patches(b, channels_last(b, image), windows), weights, groups
        )
    return _like(c, channels_first(b, convolution.add_bias(b, y, bias)), x)


@lowers("convolution_backward")
def convolution_backward(
    c: Call,
    gradient: Value,
    x: Value,
    weights: Value,
    _bias_shape: Any,
    strides: Sequence[int],
    pads: Sequence[Size],
    dilations: Sequence[int],
    is_transposed: bool,
    _extras: Sequence[Size],
    groups: int,
    _wanted: Sequence[bool],
) -> list[Value]:
    """A transposed convolution is the gradient of a plain one, with the roles exchanged."""
    b, rank = c.b, weights.rank - 2
    image, result = (gradient, x) if is_transposed else (x, gradient)
    windows = [
        replace(window, given_count=count)
        for window, count in zip(
            _windows(image.shape[2:], b.shape_of(weights)[2:], strides, pads, dilations),
            result.shape[2:],
            strict=True,
        )
    ]
    seen = patches(b, channels_last(b, image), windows)
    if is_transposed:
        of_input = convolution.apply_filters(b, seen, weights, groups)
    else:
        steps, crops = (
            (_each(strides, rank), _each(dilations, rank)),
            [(w.before, w.length) for w in windows],
        )
        of_input = convolution.convolve_transposed(b, gradient, weights, groups, *steps, crops)
    return [
        channels_first(b, of_input),
        convolution.filter_gradient(b, seen, channels_last(b, result), groups),
        b.reduce("sum", b.cast(channels_last(b, gradient), of_input.dtype), range(rank + 1), False),
    ]


@lowers(*(f"conv{rank}d conv{rank}d.padding" for rank in _RANKS))
def convolve_plainly(c: Call, *arguments: Any) -> Value:
    x, weights, bias, strides, pads, dilations, groups = arguments
    return convolve(c, x, weights, bias, strides, pads, dilations, False, [0], groups)


@lowers("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def convolve_transposed(c: Call, *arguments: Any) -> Value:
    x, weights, bias, strides, pads, extras, groups, dilations = arguments
    return convolve(c, x, weights, bias, strides, pads, dilations, True, extras, groups)


@lowers("im2col")
def to_columns(c: Call, x: Value, *geometry: Any) -> Value:
    kernel, dilations, pads, strides = geometry
    b, image = c.b, _batched(c, x, 2)
    windows = _windows(image.shape[2:], kernel, strides, pads, dilations)
    blocks = b.transpose(patches(b, channels_last(b, image), windows), (0, 5, 3, 4, 1, 2))
    return b.reshape(blocks, (*x.shape[:-3], product(blocks.shape[1:4]), product(blocks.shape[4:])))


@lowers("col2im")
def from_columns(c: Call, x: Value, lengths: Sequence[Size], *geometry: Any) -> Value:
    kernel, dilations, pads, strides = geometry
    windows = _windows(lengths, kernel, strides, pads, dilations)
    image = convolution.add_columns(c.b, _batched(c, x, 1), windows)
    return c.b.squeeze(image, range(3 - x.rank))


def _places(b: GraphBuilder, image: Value) -> Value:
    """Each element's position within its channel."""
    plane = image.shape[2:]
    return b.broadcast_to(b.reshape(b.iota(product(plane)), plane), image.shape)


@lowers(*(f"max_pool{rank}d max_pool{rank}d_with_indices" for rank in _RANKS))
def max_pool(c: Call, x: Value, *options: Any) -> Any:
    *geometry, ceil_mode = options
    b, image = c.b, _batched(c, x, _rank(c))
    windows = _windows(image.shape[2:], *geometry)
    windows = list(map(pooling.rounded_up, windows)) if ceil_mode else windows
    y = _like(c, pooling.pool_maxima(b, image, windows), x)
    if len(c.dtypes) == 1:
        return y
    return [y, _like(c, pooling.places_of_maxima(b, image, windows, _places(b, image)), x)]


@lowers(*(f"avg_pool{rank}d" for rank in _RANKS))
def average_pool(c: Call, x: Value, *options: Any) -> Value:
    image = _batched(c, x, _rank(c))
    return _like(c, pooling.pool_means(c.b, image, *_averaged(image, options), *options[5:]), x)


def _averaged(image: Value, options: Sequence[Any]) -> tuple[list[Sliding], list[Sliding] | None]:
    """Returns an average pool's windows, and those whose padding counts."""
    *geometry, ceil_mode, counts_padding = options[:5]
    declared = _windows(image.shape[2:], *geometry)
    windows = list(map(pooling.rounded_up, declared)) if ceil_mode else declared
    return windows, declared if counts_padding else None


@lowers("avg_pool2d_backward avg_pool3d_backward")
def average_pool_backward(c: Call, gradient: Value, x: Value, *options: Any) -> Value:
    b, image, gradient = c.b, _batched(c, x, _rank(c)), c.wide(_batched(c, gradient, _rank(c)))
    windows, counted = _averaged(image, options)
    shares = b.div(gradient, pooling.divisors(b, windows, counted, options[5], gradient.dtype))
    (batch, channels, *counts), taps = shares.shape, product(w.size for w in windows)
    columns = b.broadcast_to(b.unsqueeze(shares, [2]), (batch, channels, taps, *counts))
    flat = b.reshape(columns, (batch, channels * taps, product(counts)))
    return _like(c, convolution.add_columns(b, flat, windows), x)


@lowers("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def max_pool_backward(c: Call, gradient: Value, x: Value, *options: Any) -> Value:
    b, image = c.b, channels_last(c.b, _batched(c, x, _rank(c)))
    batch, *lengths, channels = image.shape
    shares, places = (channels_last(b, _batched(c, y, _rank(c))) for y in (gradient, options[-1]))
    blank = b.full((batch, product(lengths), channels), 0, shares.dtype)
    indices = b.iota(batch, 0, image.rank), places, b.iota(channels, -1, image.rank)
    return _like(
        c, channels_first(b, b.reshape(b.scatter(blank, indices, shares, "add"), image.shape)), x
    )


def _bins(b: GraphBuilder, x: Value, axis: int, count: Size) -> tuple[Value, Formula | None]:
    """Splits `axis` into `count` bins.

    Also returns a mask of their real elements, or None if all are real.
    """
    length = b.shape_of(x)[axis]
    if (size := dims.exact_quotient(length, count)) is not None:
        return b.reshape(x, replaced(x.shape, axis, count, size)), None
    b.facts.require(le(1, length), "an empty axis cannot be pooled")
    number = Formula(b, b.iota(count, 0, 2))
    last = ((number + 1) * length - 1) / count
    places = number * length / count + b.iota(dims.ceildiv(length, count) + 1)
    inside = (places <= last).reshape(*places.value.shape, *[1] * (x.rank - 1 - axis))
    return b.gather(x, places.min(last).stored().value, axis), inside


@lowers(*(f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d" for rank in _RANKS))
def adaptive_average(c: Call, x: Value, counts: Sequence[Size]) -> Value:
    b, y, counts = c.b, c.wide(x), _each(counts, _rank(c))
    if all(count == 1 for count in counts):
        return b.mean(y, range(-len(counts), 0))
    for axis, count in enumerate(counts, x.rank - len(counts)):
        bins, inside = _bins(b, y, axis, count)
        if inside is None:
            y = b.mean(bins, [axis + 1], keepdims=False)
        else:
            sizes = inside.to(y.dtype).reduce("sum", 1, keepdims=False)
            y = (inside.choose(bins, 0).reduce("sum", axis + 1, keepdims=False) / sizes).value
    return y


@lowers("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_maximum(c: Call, x: Value, counts: Sequence[Size]) -> list[Value]:
    """A short bin repeats its last element, which changes neither result."""
    b, image = c.b, _batched(c, x, _rank(c))
    y, places = image, _places(b, image)
    for axis, count in reversed(list(enumerate(_each(counts, _rank(c)), 2))):
        bins, numbers = Formula(b, _bins(b, y, axis, count)[0]), _bins(b, places, axis, count)[0]
        places = b.squeeze(pooling.place_of_maximum(b, bins.value, numbers, [axis + 1]), [axis + 1])
        y = bins.reduce("max", axis + 1, keepdims=False).value
    return [_like(c, y, x), _like(c, places, x)]
