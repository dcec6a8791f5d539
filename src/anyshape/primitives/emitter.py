"""Appends nodes to a graph, with type inference, constant folding and CSE.

Common subexpression elimination is by value numbering: an operation that is emitted again on the
same operands gives the earlier result.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from anyshape.dims import Expr, Facts, Size, atoms_of
from anyshape.errors import ModelError, SizeTooLongError, UnsupportedError
from anyshape.graph import Array, DType, Graph, Kind, Node, TensorType, Value
from anyshape.graph.dtypes import INT64
from anyshape.loops.terms import postorder
from anyshape.primitives.base import DataError, Primitive, numbers
from anyshape.primitives.control import Control
from anyshape.primitives.pointwise import Cast
from anyshape.primitives.sources import SMALL_CONSTANT, Constant, Parameter, Sizes
from anyshape.primitives.views import Copy, View
from anyshape.runtime.abi import MOST_ELEMENTS, TOO_MANY_ELEMENTS

_HIGHEST_RANK = 64  # NumPy's
# `evaluate` computes tensors of up to this many elements, plus 16 for each element of a constant
# that it reads.
_MOST_EVALUATED, _MOST_GROWTH = 2**22, 16
_LONGEST_FOLDED = 24  # terms, factors or levels of a number that is computed from sizes


class Emitter:
    """Emits one graph. A region's emitter has a parent, and captures the outer values it uses."""

    def __init__(self, facts: Facts, parent: Emitter | None = None) -> None:
        self.facts = facts
        self.graph = Graph(facts)
        self.captured: list[Value] = []  # the outer values behind the region's last inputs
        self._parent = parent
        self._local: dict[Value, Value] = {}
        self._known: dict[Hashable, Value] = {}

    def region(self) -> Self:
        return type(self)(self.facts.branch(), self)

    def lineage(self) -> Iterator[Emitter]:
        """This emitter, and those of the graphs around it."""
        yield self
        if self._parent is not None:
            yield from self._parent.lineage()

    def evaluate(self, value: Value) -> Array:
        """The elements of a static value that is too large to have been folded."""
        arrays: dict[Value, Array] = {}
        most = _MOST_EVALUATED
        for x in postorder([value], lambda x: x.operands):
            if x.constant is not None:
                arrays[x] = x.constant
                most += _MOST_GROWTH * x.constant.size
                continue
            assert x.is_static and isinstance(x.op, Primitive)
            if math.prod(numbers(x.shape)) > most:
                raise UnsupportedError(
                    f"{self.facts.origin}: it needs the contents of {x.type}, "
                    "a constant that is too large to compute while compiling"
                )
            try:
                with np.errstate(all="ignore"):
                    arrays[x] = np.asarray(x.op.evaluate(*(arrays[y] for y in x.operands)))
            except DataError as error:
                raise ModelError(f"{self.facts.origin}: {error}") from None
        return arrays[value]

    def known(self, value: Value) -> Array | None:
        """The elements of `value`, if it is static and not too large to evaluate."""
        with contextlib.suppress(UnsupportedError):
            return self.evaluate(value) if value.is_static else None
        return None

    def precomputed(self, value: Value) -> Value:
        """`value` as a constant, if it is known. NumPy is done before a kernel is compiled."""
        array = self.known(value)
        return value if array is None else self.constant(array, is_data=True)

    def input(self, declared: TensorType, name: str = "", kind: Kind = Kind.ACTIVATION) -> Value:
        self._check_limits(declared, f"input '{name}'")
        value = Value(self._simplified(declared), name=name, kind=kind)
        self.graph.inputs.append(value)
        self._local[value] = value
        return value

    def finish(self, outputs: Sequence[Value]) -> Graph:
        self.graph.outputs = [self.local(output) for output in outputs]
        return self.graph

    def constant(self, data: Any, dtype: DType | None = None, is_data: bool = False) -> Value:
        """`data` as a tensor. An array is not copied, and must never change."""
        array = np.asarray(data, dtype)
        small = array.size <= SMALL_CONSTANT
        key = (array.dtype, array.shape, array.tobytes(), is_data) if small else id(array)
        if key not in self._known:
            self._known[key] = self._append(
                Constant(array, is_data), (), [TensorType(array.dtype, array.shape)]
            )[0]
            self._known[key].contents = array
        return self._known[key]

    def sizes(self, elements: Size | Sequence[Size] | Array, dtype: DType = INT64) -> Value:
        """A tensor that holds sizes: a scalar for one size, a vector for a sequence."""
        given = np.asarray(elements, object)
        flat = tuple(
            self.facts.simplify(e) if isinstance(e, Expr) else int(e) for e in given.ravel()
        )
        if all(isinstance(element, int) for element in flat):
            wrapped = np.array([element % 2**64 for element in flat], np.uint64)  # type: ignore[operator]
            return self.constant(wrapped.astype(dtype).reshape(given.shape))
        op = Sizes(flat, given.shape, dtype)
        if op not in self._known:
            self._known[op] = self._append(op, (), [TensorType(dtype, given.shape)])[0]
            self._known[op].contents = np.array(flat, object).reshape(given.shape)
        return self._known[op]

    def emit(self, op: Primitive, *operands: Value) -> Value:
        if isinstance(op, Constant):
            return self.constant(op.array, is_data=op.is_data)
        if isinstance(op, Sizes):
            return self.sizes(np.array(op.elements, object).reshape(op.shape), op.dtype)
        op = op.map_sizes(self.facts.simplify)
        operands = tuple(map(self.local, operands))
        key = (op, operands)
        if key not in self._known:
            types = [self._simplified(operand.type) for operand in operands]
            result = op.infer(self.facts, *types)
            self._check_limits(result, self.facts.origin)
            folded = self._fold(op, operands, self._simplified(result))
            self._known[key] = folded or self._append(op, operands, [result])[0]
        return self._known[key]

    def emit_control(self, op: Control, *operands: Value) -> tuple[Value, ...]:
        op = op.map_sizes(self.facts.simplify)
        return self._append(op, tuple(map(self.local, operands)), op.types)

    def local(self, value: Value) -> Value:
        """`value` as a value of this graph: an outer value is captured, or rebuilt if known."""
        if value not in self._local:
            assert self._parent is not None, f"{value} belongs to another graph"
            if value.is_static or value.contents is not None:
                # The value is rebuilt here, so that it still folds and is still computed only once.
                for x in postorder([value], lambda x: () if x in self._local else x.operands):
                    if x not in self._local:
                        assert isinstance(x.op, Primitive)
                        self._local[x] = self.emit(x.op, *x.operands)
            elif _shows_a_weight(value):  # a matmul here can then read the weight in place
                assert isinstance(value.op, Primitive)
                self._local[value] = self.emit(value.op, *value.operands)
            else:
                self.captured.append(value)
                self._local[value] = self.input(value.type, value.name, value.kind)
        return self._local[value]

    def _check_limits(self, declared: TensorType, owner: str) -> None:
        """Checks the rank and the fixed sizes. The host program checks the symbolic sizes."""
        if (rank := len(declared.shape)) > _HIGHEST_RANK:
            raise UnsupportedError(
                f"{owner}: it needs rank {rank}, but the limit is {_HIGHEST_RANK}"
            )
        if math.prod(size for size in declared.shape if type(size) is int and size) > MOST_ELEMENTS:
            raise ModelError(f"{owner}: {TOO_MANY_ELEMENTS}")

    def _simplified(self, declared: TensorType) -> TensorType:
        shape = tuple(map(self.facts.simplify, declared.shape))
        return declared if shape == declared.shape else TensorType(declared.dtype, shape)

    def _append(
        self, op: Primitive, operands: tuple[Value, ...], types: Sequence[TensorType]
    ) -> tuple[Value, ...]:
        node = Node(op, operands, self.facts.origin)
        node.results = tuple(Value(self._simplified(result), node) for result in types)
        if not isinstance(op, Control) and all(x.is_weight for x in operands) and not node.symbols:
            own = Kind.PARAMETER if isinstance(op, Parameter) else Kind.CONSTANT
            node.results[0].kind = max([own, *(operand.kind for operand in operands)])
        self.graph.nodes.append(node)
        self._local.update((result, result) for result in node.results)
        return node.results

    def _fold(self, op: Primitive, operands: tuple[Value, ...], result: TensorType) -> Value | None:
        """Constant folding: the result, or None if it is not known or too large to keep."""
        shape = [size for size in result.shape if isinstance(size, int)]
        if len(shape) < len(result.shape) or np.prod(shape, dtype=float) > SMALL_CONSTANT:
            return None
        arrays = [operand.contents for operand in operands if operand.contents is not None]
        symbolic_attributes = op.map_sizes(lambda _: 0) is not op
        if len(arrays) < len(operands) or symbolic_attributes or isinstance(op, Copy | Parameter):
            return None
        try:
            with np.errstate(all="ignore"):
                if all(array.dtype != object for array in arrays):
                    is_data = any(isinstance(x.op, Constant) and x.op.is_data for x in operands)
                    return self.constant(np.array(op.evaluate(*arrays)), is_data=is_data)
                sizes = op.evaluate_sizes(self.facts, [x.type for x in operands], *arrays)
        except DataError as error:
            raise ModelError(f"{self.facts.origin}: {error}") from None
        except SizeTooLongError:
            return None
        only_moves = bool(operands[op.moved_operands])
        if sizes is None or (not only_moves and any(map(_is_long, np.ravel(sizes)))):
            return None
        return self.sizes(sizes, result.dtype)


def _shows_a_weight(value: Value) -> bool:
    """Whether `value` is a parameter, or a view or a cast of one weight."""
    return (
        value.is_weight and isinstance(value.op, Parameter | View | Cast) and not value.operands[1:]
    )


def _is_long(size: Size) -> bool:
    """Whether `size` is too long an expression to fold. A kernel then computes it."""
    if not isinstance(size, Expr):
        return False
    depth = max(atom.order[0] for atom in atoms_of(size))
    return max(len(size.terms), len(size.terms[0][0]), depth) > _LONGEST_FOLDED
