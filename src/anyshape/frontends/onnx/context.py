"""`NodeContext`: a converter's access to one ONNX node's inputs, attributes and builder."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import onnx
from onnx import AttributeProto

from anyshape.dims import Expr, Size, eq, symbols_of
from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.onnx.ordering import name_of
from anyshape.frontends.onnx.registry import Entry, Maps, Strings
from anyshape.frontends.onnx.tensors import decoded, numpy_dtype
from anyshape.frontends.source import NeedsValuesError
from anyshape.graph import Array, DType, TensorType, Value
from anyshape.graph.dtypes import is_integer, widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.control import Fallback, Item

if TYPE_CHECKING:
    from anyshape.frontends.onnx.scope import Scope


class _Required(enum.Enum):
    REQUIRED = enum.auto()


_REQUIRED = _Required.REQUIRED

RULE = "_inference_rule"  # the attribute that holds a node's JSON shape rule


class NodeContext:
    """`n[0]` is a required input, `n.optional(2)` one that may be absent, `n.b` the builder.

    An attribute without a default is required.
    """

    def __init__(self, scope: Scope, proto: onnx.NodeProto, inputs: Sequence[Entry | None]) -> None:
        self.scope, self.proto, self.inputs = scope, proto, list(inputs)
        self.b: GraphBuilder = scope.builder
        self.facts = self.b.facts
        self.op_type: str = proto.op_type
        self.opset: int = scope.opset_of(proto.domain)
        self.output_count = len(proto.output)
        self._attributes = scope.attributes_of(proto)

    # Errors

    def expect(self, holds: bool, message: str) -> None:
        """Refuses a malformed node."""
        if not holds:
            raise ModelError(f"{self.facts.origin}: {message}")

    def unsupported(self, what: str) -> NoReturn:
        """Refuses a valid node."""
        raise UnsupportedError(f"{self.facts.origin}: {what} is not supported")

    # Inputs and outputs

    def __getitem__(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise ModelError(f"{self.facts.origin}: input {position} is missing")
        return value

    def optional(self, position: int) -> Value | None:
        entry = self.inputs[position] if position < len(self.inputs) else None
        if not (entry is None or isinstance(entry, Value)):
            kind = {Strings: "a string tensor", Maps: "a map"}.get(type(entry), "a sequence")
            self.unsupported(f"{kind} as input {position}")
        return entry

    @property
    def operands(self) -> list[Value]:
        """The inputs of a variadic operator: at least one, and none absent."""
        return [self[position] for position in range(max(len(self.inputs), 1))]

    def rounded(self, sums: Value, dtype: DType) -> Value:
        """The `sums` of a matmul or a convolution as its result, of `dtype`.

        Exporters write scales and biases as nodes of their own. These go on from the `unrounded`
        sums, as in onnxruntime, so a 16-bit product may be out of range until they have applied.
        """
        result = self.b.cast(sums, dtype)
        is_folded = result.constant is not None  # equal constants are one value
        if sums.dtype == widened(dtype) != dtype and not is_folded:
            self.scope.model.unrounded[result] = sums
        return result

    def unrounded(self, x: Value) -> Value:
        return self.scope.model.unrounded.get(x, x)

    def constant(self, array: Array) -> Value | Strings:
        """An array of objects holds strings."""
        if array.dtype == object:
            return Strings(self.b.constant(self.scope.model.codes(array)))
        return self.b.constant(array)

    def wants(self, output: int) -> bool:
        return output < self.output_count and self.proto.output[output] != ""

    def sizes(self, x: Value, count: int | None = None) -> list[Size]:
        """The elements of a short integer tensor: numbers, expressions, or read at run time.

        `count` is how many a valid node has, for a tensor whose type leaves that open.
        """
        self.expect(is_integer(x.dtype), f"sizes must be integers, not {x.dtype}")
        if isinstance(self.facts.simplify(x.count), Expr):
            if count is None:
                return [*self.known_ints(x, "a list of sizes of no fixed length")]
            self.facts.require(eq(x.count, count), f"there must be {count} sizes")
            x = self.b.reshape(x, (count,))
        return self.b.items(x)

    def known(self, x: Value, what: str) -> Array:
        """Returns the compile-time value of `x`, which decides the structure of the graph."""
        if x.constant is not None:
            return x.constant
        if self.b.shape_of(x) == (0,):
            return np.empty(0, x.dtype)
        if x.contents is not None:
            sizes = self.b.items(x)
            if not any(isinstance(size, Expr) for size in sizes):
                return np.array(sizes, x.dtype).reshape(x.contents.shape)
        elif x.is_static:
            return self.b.evaluate(x)
        names = self._inputs_behind(x)
        if not names:
            self.unsupported(f"{what} that may differ from call to call")
        message = f"{self.facts.origin}: {what} cannot be known without the values of {names}"
        raise NeedsValuesError(names, message)

    def known_ints(self, x: Value, what: str) -> list[int]:
        self.expect(is_integer(x.dtype), f"{what} must be integers, not {x.dtype}")
        return [int(number) for number in self.known(x, what).flat]

    def fixed(self, size: Size, what: str) -> int:
        """Returns `size` as an int, and refuses one that may differ from call to call."""
        size = self.facts.simplify(size)
        if isinstance(size, Expr):
            self.unsupported(f"{what} that is not fixed ({size})")
        return size

    def _inputs_behind(self, x: Value) -> list[str]:
        """The graph inputs whose values and sizes, once pinned, make `x` a constant."""
        inputs = self.scope.model.inputs
        builders = list(self.b.lineage())
        outer = {b.local(value): value for b in builders for value in b.captured}
        sources = {
            symbol: node.operands
            for b in builders
            for node in b.graph.nodes
            if isinstance(node.op, Item)
            for symbol in node.op.learned
        }
        seen, waiting = set(), [x]
        while waiting:
            value = waiting.pop()
            if value in seen or value.is_static:
                continue
            seen.add(value)
            waiting += [outer[value]] if value in outer else value.operands
            for size in value.contents.flat if value.contents is not None else ():
                for symbol in symbols_of(size):
                    if symbol not in sources:
                        return []
                    waiting += sources[symbol]
        return [name for name, value in inputs.items() if value in seen]

    # Attributes

    def has(self, name: str) -> bool:
        return name in self._attributes

    def resolved_proto(self) -> onnx.NodeProto:
        """A copy of the node without its rule, in which no attribute refers to a function's."""
        node = onnx.NodeProto()
        node.CopyFrom(self.proto)
        del node.attribute[:]
        for name, attribute in self._attributes.items():
            if name != RULE:
                node.attribute.append(attribute)
                node.attribute[-1].name = name
        return node

    def _attribute(self, name: str, kind: int, default: Any) -> Any:
        attribute = self._attributes.get(name)
        if attribute is None:
            self.expect(default is not _REQUIRED, f"the attribute '{name}' is missing")
            return default
        if attribute.type != kind:
            wanted, given = map(AttributeProto.AttributeType.Name, (kind, attribute.type))
            self.expect(False, f"the attribute '{name}' must be {wanted}, not {given}")
        value = onnx.helper.get_attribute_value(attribute)
        if kind == AttributeProto.STRINGS:
            return list(map(decoded, value))
        return decoded(value) if kind == AttributeProto.STRING else value

    def integer(self, name: str, default: int | _Required = _REQUIRED) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self._attribute(name, AttributeProto.INT, default))

    def real(self, name: str, default: float | _Required = _REQUIRED) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def text(self, name: str, default: str | _Required = _REQUIRED) -> str:
        return str(self._attribute(name, AttributeProto.STRING, default))

    def choice(self, name: str, *options: str) -> str:
        """Reads a string attribute that must be one of `options`, by default the first."""
        chosen = self.text(name, options[0])
        self.expect(chosen in options, f"{name} must be one of {list(options)}, not '{chosen}'")
        return chosen

    def integers(self, name: str, default: Sequence[int] | _Required = _REQUIRED) -> list[int]:
        return list(self._attribute(name, AttributeProto.INTS, default))

    def reals(self, name: str, default: Sequence[float] | _Required = _REQUIRED) -> list[float]:
        return list(self._attribute(name, AttributeProto.FLOATS, default))

    def texts(self, name: str, default: Sequence[str] | _Required = _REQUIRED) -> list[str]:
        return list(self._attribute(name, AttributeProto.STRINGS, default))

    def dtype(self, name: str, default: DType | _Required = _REQUIRED) -> DType:
        """An attribute that holds one of ONNX's element type numbers. 0 means the default."""
        if default is not _REQUIRED and not self.integer(name, 0):
            return default
        return numpy_dtype(self.integer(name), self.facts.origin)

    def tensor(self, name: str) -> Array:
        """Strings come as an array of objects."""
        tensor, read = (
            self._attribute(name, AttributeProto.TENSOR, _REQUIRED),
            self.scope.model.read,
        )
        return read.strings(tensor) if tensor.data_type == onnx.TensorProto.STRING else read(tensor)

    def sparse_tensor(self, name: str) -> Array:
        return self.scope.model.read(self._attribute(name, AttributeProto.SPARSE_TENSOR, _REQUIRED))

    def graph(self, name: str) -> onnx.GraphProto:
        graph: onnx.GraphProto = self._attribute(name, AttributeProto.GRAPH, _REQUIRED)
        return graph

    # Other ways to convert

    def call(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        """The first output of another standard operator, as the newest opset defines it."""
        return self.scope.call(op_type, inputs, attributes)

    def with_inputs(self, inputs: Sequence[Value | None]) -> NodeContext:
        """This node with other inputs, to hand to the converter of a similar operator."""
        other = copy.copy(self)
        other.inputs = list(inputs)
        return other

    def fallback(
        self,
        function: Callable[..., Sequence[Array]],
        operands: Sequence[Value],
        types: Sequence[tuple[DType, Sequence[Size | None]]],
    ) -> Sequence[Value]:
        """Runs `function` in NumPy, and reports that. A size of None is learned from the run."""
        learned = []
        results = []
        for dtype, shape in types:
            sizes: list[Size] = []
            for size in shape:
                if size is None:
                    learned.append(self.facts.fresh())
                sizes.append(learned[-1].size if size is None else size)
            results.append(TensorType(dtype, tuple(sizes)))
        name = name_of(self.proto)
        op = Fallback(tuple(results), tuple(learned), name, function)
        return self.b.emit_control(op, *operands)
