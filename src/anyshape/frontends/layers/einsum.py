"""Einsum, as a chain of batched matmuls."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from anyshape import dims
from anyshape.dims import Facts, Size, eq, product
from anyshape.graph import Value
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import expect

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Labelled(NamedTuple):
    """A tensor with a label for each axis.

    A label is a letter, or for an axis of the ellipsis its distance from the end.
    """

    value: Value
    labels: Sequence[str]

    def sizes(self, labels: Sequence[str]) -> list[Size]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def arranged(self, b: GraphBuilder, labels: Sequence[str]) -> Value:
        return b.transpose(self.value, [self.labels.index(label) for label in labels])


def einsum(b: GraphBuilder, equation: str, tensors: Sequence[Value]) -> Value:
    """The last matmul of 16-bit floats gives float32 sums, which the caller rounds."""
    operands, output = _parse(b.facts, equation, tensors)
    waiting = [_diagonal(b, operand) for operand in operands]
    while len(waiting) > 1:
        left = waiting.pop(0)
        right = min(waiting, key=lambda other: _cost(left, other))
        waiting.remove(right)
        needed = {*output, *(label for other in waiting for label in other.labels)}
        waiting.insert(0, _contract(b, left, right, needed, widens=not waiting))
    return _summed(b, waiting[0], output).arranged(b, output)


def _cost(left: _Labelled, right: _Labelled) -> int:
    added = [label for label in right.labels if label not in left.labels]
    return dims.estimate(product(right.sizes(added)))


def _parse(
    facts: Facts, equation: str, tensors: Sequence[Value]
) -> tuple[list[_Labelled], list[str]]:
    equation = "".join(equation.split())
    inputs, arrow, result = equation.partition("->")
    terms = inputs.split(",")
    expect(len(terms) == len(tensors), facts, f"'{equation}' needs {len(terms)} operands")

    def labels(term: str, unnamed: int) -> list[str]:
        match = _TERM.fullmatch(term)
        expect(match is not None, facts, f"'{equation}' is not an equation")
        assert match is not None
        return [*match[1], *map(str, range(unnamed if match[2] else 0, 0, -1)), *match[3]]

    operands = []
    for term, x in zip(terms, tensors, strict=True):
        operands.append(_Labelled(x, labels(term, x.rank - len(term.replace(".", "")))))
        expect(len(operands[-1].labels) == x.rank, facts, f"'{term}' does not fit rank {x.rank}")
    uses = Counter(label for operand in operands for label in operand.labels)
    if not arrow:
        result = "..." + "".join(sorted(c for c in uses if c.isalpha() and uses[c] == 1))
    output = labels(result, sum(label.isdigit() for label in uses))
    valid = len(set(output)) == len(output) and uses.keys() >= set(output)
    expect(valid, facts, f"the output of '{equation}' must have distinct labels from the inputs")
    return operands, output


def _diagonal(b: GraphBuilder, x: _Labelled) -> _Labelled:
    """`x` with each repeated label as one axis."""
    distinct = list(dict.fromkeys(x.labels))
    if len(distinct) == len(x.labels):
        return x
    sizes, indices = x.sizes(distinct), []
    for label, size in zip(x.labels, x.value.shape, strict=True):
        axis = distinct.index(label)
        b.facts.require(eq(size, sizes[axis]), f"the axes labelled '{label}' must be of one size")
        indices.append(b.iota(sizes[axis], axis, len(distinct)))
    return _Labelled(b.take(x.value, indices), distinct)


def _summed(b: GraphBuilder, x: _Labelled, needed: Collection[str]) -> _Labelled:
    axes = [axis for axis, label in enumerate(x.labels) if label not in needed]
    kept = [label for label in x.labels if label in needed]
    return _Labelled(b.reduce("sum", x.value, axes, keepdims=False), kept)


def _contract(
    b: GraphBuilder, left: _Labelled, right: _Labelled, needed: set[str], widens: bool
) -> _Labelled:
    left, right = (
        _summed(b, left, {*needed, *right.labels}),
        _summed(b, right, {*needed, *left.labels}),
    )
    batch = [label for label in left.labels if label in right.labels and label in needed]
    inner = [label for label in left.labels if label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    shared = b.broadcast_shapes(left.sizes(inner), right.sizes(inner))
    height, width = left.sizes(rows), right.sizes(columns)

    def matrices(
        x: _Labelled, order: list[str], down: Sequence[Size], across: Sequence[Size]
    ) -> Value:
        full = b.broadcast_to(x.arranged(b, batch + order), (*x.sizes(batch), *down, *across))
        return b.reshape(full, (*x.sizes(batch), product(down), product(across)))

    first = matrices(left, rows + inner, height, shared)
    second = matrices(right, inner + columns, shared, width)
    result = b.matmul(first, second, widens) if inner else b.mul(first, second)
    return _Labelled(
        b.reshape(result, (*result.shape[:-2], *height, *width)), batch + rows + columns
    )
