"""Applies shape rules to a graph's values, giving symbolic sizes with no rule left to interpret."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from anyshape.dims import Size, eq
from anyshape.errors import ModelError
from anyshape.graph import DType, TensorType, Value
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import expect
from anyshape.primitives.sources import SMALL_CONSTANT
from anyshape.rules.rule import Contents, ShapeRule

_MOST_RULES = 1024


@functools.lru_cache(_MOST_RULES)
def _loaded(text: str) -> ShapeRule:
    return ShapeRule(text)


def rule_types(
    text: str, b: GraphBuilder, inputs: Sequence[Value | None], dtypes: Sequence[DType] = ()
) -> list[TensorType]:
    """Returns the result types that a rule gives.

    If the rule has no dtypes, the results have `dtypes`, or else that of the first input.
    """
    try:
        rule = _loaded(text)
    except ModelError as error:
        raise ModelError(f"{b.facts.origin}: {error}") from None

    def contents(index: int) -> Contents | None:
        x = inputs[index]
        return Contents(x.dtype, x.count, functools.partial(_element, b, x)) if x else None

    shapes = rule._apply(b.facts, [b.shape_of(x) if x else None for x in inputs], contents)
    fits = all(size < 2**63 for shape in shapes for size in shape if isinstance(size, int))
    expect(fits, b.facts, "the shape rule gives a size that is too large for 64 bits")
    chosen = rule.dtypes or dtypes or [x.dtype for x in inputs if x][:1] * len(shapes)
    expect(bool(chosen), b.facts, 'without inputs, a shape rule needs a "dtype"')
    problem = f"the shape rule has {len(shapes)} outputs, not {len(chosen)}"
    expect(len(chosen) == len(shapes), b.facts, problem)
    return list(map(TensorType, chosen, shapes))


def _element(b: GraphBuilder, x: Value, position: int) -> Size:
    count = b.facts.simplify(x.count)
    if x.contents is not None and isinstance(count, int) and count <= SMALL_CONSTANT:
        return b.items(x)[position]
    return b.item(b.slice(b.reshape(x, (count,)), 0, position, 1))


def held_to(b: GraphBuilder, results: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
    """Gives `results` the declared sizes of `types`, with run-time checks that they agree."""
    problem = f"there are {len(results)} results, but shapes for {len(types)}"
    expect(len(results) == len(types), b.facts, problem)
    for index, (x, declared) in enumerate(zip(results, types, strict=True)):
        fits = (x.dtype, x.rank) == (declared.dtype, len(declared.shape))
        expect(fits, b.facts, f"result {index} is {x.type}, but its shape rule says {declared}")
        for axis, sizes in enumerate(zip(x.shape, declared.shape, strict=True)):
            reason = f"axis {axis} of result {index} must have the size that its shape rule gives"
            b.facts.require(eq(*sizes), reason)
    return [b.reshape(x, declared.shape) for x, declared in zip(results, types, strict=True)]
