"""A graph under construction, run node by node as it grows.

The feeds are drawn along with the inputs, so a generator sees the real shapes and values of every
tensor and needs no shape rules of its own.
"""

from __future__ import annotations

import contextlib
import itertools
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuzz import oracle, precision
from fuzz.tensors import (
    BOOL,
    FEEDS,
    FLOAT32,
    FLOAT64,
    INT64,
    ONE,
    Dim,
    Shape,
    Tensor,
    count,
    fixed,
    is_fixed,
    peak,
)

OPSETS = (9, 11, 13, 14, 17, 17, 18, 18, 20, 21, 23, 23)
EDGES = (*range(3, 10), *(width + n for width in (12, 16, 24, 32, 48, 64) for n in (-1, 0, 1)))
LARGE = (96, 127, 128, 129, 200, 257, 385, 515, 1025, 2051, 4500)
MOST_ELEMENTS = 600_000


class UnfitError(Exception):
    """This step does not apply here. The generator takes back what it added."""


def require(condition) -> None:
    if not condition:
        raise UnfitError


def onnx_type(dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declared(x: Tensor, shape=None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(x.name, onnx_type(x.dtype), shape)


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and every name that its subgraphs read."""
    inner = (inner for attribute in node.attribute for inner in attribute.g.node)
    return [*node.input, *(name for each in inner for name in names_read(each))]


class Sketch:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.random.choice(OPSETS)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.pool: list[Tensor] = []  # what later steps may use
        self.tensors: dict[str, Tensor] = {}
        self._serial = itertools.count()
        self._dim_names: dict[Dim, str] = {}
        self._share_fixed = self.pick(0.1, 0.3, 0.3, 0.3, 0.3, 0.6, 0.6, 1)
        large = self.chance(0.3)
        tiny = (0, 0, 1, 2, 5) if self.chance(0.6) else (1, 2, 3)
        self._sizes = (
            range(2, 8),
            (1, 1, 2, 3),
            tiny,
            EDGES,
            LARGE + EDGES[-9:] if large else EDGES,
        )
        self._room = np.array([2000, 2000, 2000, 6000, 150_000 if large else 12_000])

    # Choices

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def axis(self, rank: int) -> int:
        """Any axis, counted from either end where the opset allows."""
        require(rank)
        return self.spelled(self.random.randrange(rank), rank)

    def spelled(self, axis: int, rank: int) -> int:
        return axis % rank - (rank if self.opset >= 11 and self.chance(0.4) else 0)

    def axes(self, rank: int) -> list[int]:
        require(rank)
        chosen = self.random.sample(range(rank), self.random.randint(1, min(rank, 3)))
        return [self.spelled(axis, rank) for axis in chosen]

    def fixed_dim(
        self, beside: Shape = (), options=(1, 1, 1, 2, *EDGES, 96, 130, 192, 2100)
    ) -> Dim:
        room = (4 * self._room // np.maximum(count(beside), 1)).min()
        return fixed(self.pick(*([n for n in options if n <= room] or [min(options)])))

    def free_dim(self, beside: Shape = ()) -> Dim:
        """A size that varies, and keeps a tensor that also has the axes `beside` affordable."""
        room = np.maximum(self._room // np.maximum(count(beside), 1), 3)
        known = [dim for dim in self._dim_names if (dim <= room).all()]
        if known and self.chance(0.25):
            return self.pick(*known)
        limits = zip(self._sizes, room, strict=True)
        return tuple(self.pick(*([n for n in ns if n <= most] or [1, 2, 3])) for ns, most in limits)

    def dim(self, beside: Shape = ()) -> Dim:
        return self.fixed_dim(beside) if self.chance(self._share_fixed) else self.free_dim(beside)

    def shape(self, rank: int, beside: Shape = ()) -> Shape:
        dims: list[Dim] = []
        for _ in range(rank):
            dims.append(self.dim((*beside, *dims)))
        if self.chance(0.5):
            self.random.shuffle(dims)
        return tuple(reversed(dims))

    def broadcastable(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`, along some axes only in some feeds."""

        def vary(dim: Dim) -> Dim:
            return self.pick(dim, dim, dim, ONE, tuple(self.pick(1, size) for size in dim))

        return tuple(map(vary, shape[self.pick(0, self.random.randint(0, len(shape))) :]))

    # Sources

    def draw(self, sizes, dtype) -> np.ndarray:
        dtype = np.dtype(dtype)
        if dtype == BOOL:
            return np.asarray(self.numbers.random(sizes) < self.pick(0.1, 0.5, 0.5, 0.9))
        if dtype.kind == "f":
            return np.asarray(self.numbers.integers(-16, 17, sizes) / 8, dtype)
        return np.asarray(self.numbers.integers(0 if dtype.kind == "u" else -9, 10, sizes), dtype)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._serial)}"

    def placeholder(self, values, prefix: str = "t") -> Tensor:
        """A tensor that the caller will define."""
        values = [np.asarray(value) for value in values]
        x = Tensor(self.name(prefix), values, True, np.array([peak(value) for value in values]))
        self.tensors[x.name] = x
        return x

    def fed(self, values) -> Tensor:
        """A new input with these values."""
        x = self.placeholder(values, "x")
        require(count(x.shape).max() <= MOST_ELEMENTS)
        self.inputs.append(declared(x, [self._declare(dim) for dim in x.shape]))
        return x

    def _declare(self, dim: Dim) -> int | str | None:
        if is_fixed(dim):
            return dim[0]
        name = self._dim_names.setdefault(dim, f"n{len(self._dim_names)}")
        return None if self.chance(0.1) else name

    def input(self, shape: Shape, dtype) -> Tensor:
        require(count(shape).max() <= MOST_ELEMENTS)
        return self.fed(self.draw([dim[feed] for dim in shape], dtype) for feed in range(FEEDS))

    def indices(self, shape: Shape, limit: Dim, dtype=INT64, negative: bool = True) -> Tensor:
        """A new input of valid positions on an axis of size `limit`."""
        require(((count(shape) == 0) | (np.array(limit) > 0)).all())
        lowest = -1 if negative and self.opset >= 11 and self.chance(0.4) else 0
        return self.fed(
            self.numbers.integers(lowest * n, max(n, 1), [dim[feed] for dim in shape], dtype)
            for feed, n in enumerate(limit)
        )

    def constant(self, value, dtype=INT64) -> Tensor:
        x = self.placeholder([np.asarray(value, dtype)] * FEEDS, "c")
        proto = numpy_helper.from_array(x.values[0], x.name)
        if self.chance(0.15):
            self.nodes.append(helper.make_node("Constant", [], [x.name], value=proto))
        else:
            self.initializers.append(proto)
        return x

    def weights(self, shape: Shape, dtype, gain: float = 1) -> Tensor:
        """A constant if its shape allows, and an input otherwise."""
        if not all(map(is_fixed, shape)):
            return self.input(shape, dtype)
        value = self.draw([dim[0] for dim in shape], dtype)
        if value.dtype in (FLOAT32, FLOAT64) and self.chance(0.5):
            value = self.numbers.standard_normal(value.shape)  # numbers that need all their bits
        return self.constant(value * gain, dtype)

    def operand(self, shape: Shape, dtype) -> Tensor:
        """An earlier tensor, a constant or a new input."""
        earlier = [x for x in self.pool if (x.shape, x.dtype) == (tuple(shape), dtype)]
        if earlier and self.chance(0.6):
            return self.pick(*earlier)
        return self.weights(shape, dtype) if self.chance(0.6) else self.input(shape, dtype)

    def partner(self, x: Tensor, dtype=None) -> Tensor:
        """A second operand: either may be the one that is broadcast."""
        shape = self.broadcastable(x.shape)
        if self.chance(0.2):
            shape = tuple(self.dim(x.shape) if dim == ONE == own else dim for dim, own in
                          zip(shape, x.shape[x.rank - len(shape) :], strict=True))  # fmt: skip
        return self.operand(x.shape if self.chance(0.3) else shape, dtype or x.dtype)

    # Nodes

    def op(self, op_type: str, *operands, **options) -> Tensor:
        return self.ops(1, op_type, *operands, **options)[0]

    def ops(self, results: int, op_type: str, *operands, **options) -> list[Tensor]:
        """Adds a node. An option becomes an attribute or an input, as this opset wants it.

        A number among the operands becomes a constant with the dtype of the first tensor.
        """
        require(onnx.defs.has(op_type, self.opset))
        schema = onnx.defs.get_schema(op_type, self.opset)
        dtype = next((x.dtype for x in operands if isinstance(x, Tensor)), INT64)
        inputs = [x if isinstance(x, Tensor | None) else self.constant(x, dtype) for x in operands]
        options = {key: value for key, value in options.items() if value is not None}
        for formal in schema.inputs[len(inputs) :]:
            value = options.pop(formal.name, options.pop(formal.name.lower(), None))
            if not isinstance(value, Tensor | None):
                value = self.constant(value, dtype if isinstance(value, float) else INT64)
            inputs.append(value)
        while inputs and inputs[-1] is None:
            inputs.pop()
        require(all(key in schema.attributes for key in options))
        require(not any(isinstance(value, Tensor) for value in options.values()))
        names = [self.name("t") for _ in range(results)]
        node = helper.make_node(op_type, [x.name if x else "" for x in inputs], names, **options)
        return self.evaluate(node)

    def evaluate(self, node: onnx.NodeProto) -> list[Tensor]:
        inner = {name for attribute in node.attribute for name in _defined(attribute.g)}
        read = [name for name in names_read(node) if name and name not in inner]
        operands = [self.tensors[name] for name in read]
        distinct = list(dict.fromkeys(operands))
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        graph = helper.make_graph([node], "step", list(map(declared, distinct)), outputs)
        feeds = [{x.name: x.values[feed] for x in distinct} for feed in range(FEEDS)]
        answers = oracle.answers(oracle.model_of(graph, self.opset), feeds)
        for name, *values in zip(node.output, *answers, strict=True):
            require(len({value.ndim for value in values}) == 1)
            require(max(value.size for value in values) <= MOST_ELEMENTS)
            with np.errstate(all="ignore"):
                exact = precision.is_exact(node.op_type, operands, values)
                scale = precision.scale_of(node.op_type, operands, values)
            if values[0].dtype == np.float16:
                require(exact and all(map(precision.fits_half, values)))
            self.tensors[name] = Tensor(name, values, exact, scale)
        self.nodes.append(node)
        return [self.tensors[name] for name in node.output]

    @contextlib.contextmanager
    def attempt(self):
        """Takes back everything that the block added if it raises."""
        parts = (self.nodes, self.inputs, self.initializers, self.pool)
        lengths = list(map(len, parts))
        try:
            yield
        except (UnfitError, oracle.RefusedError):
            for part, length in zip(parts, lengths, strict=True):
                del part[length:]
            raise

    def subgraph(self, inputs: list[Tensor], build) -> tuple[onnx.GraphProto, list[Tensor]]:
        """The nodes that `build()` adds, as a graph whose outputs are what it returns."""
        first_node, pooled = len(self.nodes), len(self.pool)
        outputs = [self.op("Identity", x) for x in build()]
        nodes = self.nodes[first_node:]
        del self.nodes[first_node:], self.pool[pooled:]
        ins, outs = ([declared(x, [None] * x.rank) for x in xs] for xs in (inputs, outputs))
        return helper.make_graph(nodes, self.name("body"), ins, outs), outputs

    # Idioms

    def cast(self, x: Tensor, dtype) -> Tensor:
        return x if x.dtype == dtype else self.op("Cast", x, to=onnx_type(dtype))

    def size(self, x: Tensor, axis: int) -> Tensor:
        """One dimension of `x` as a vector of one element, in the ways that exporters write it."""
        axis %= x.rank
        style = self.random.randrange(4)
        if style == 0 and self.opset >= 15:
            return self.op("Shape", x, start=axis, end=axis + 1)
        shape = self.op("Shape", x)
        if style == 1:
            return self.op("Slice", shape, starts=[axis], ends=[axis + 1], axes=[0])
        if style == 2:
            return self.op("Unsqueeze", self.op("Gather", shape, axis), axes=[0])
        return self.op("Gather", shape, [self.spelled(axis, x.rank)])

    def scalar(self, vector: Tensor) -> Tensor:
        return self.op("Squeeze", vector, axes=[0])

    def vector(self, *parts) -> Tensor:
        """Numbers and vectors of sizes, joined."""
        if not any(isinstance(part, Tensor) for part in parts):
            return self.constant(parts)
        return self.op("Concat", *(x if isinstance(x, Tensor) else [x] for x in parts), axis=0)

    def reshape(self, x: Tensor, *parts) -> Tensor:
        allowzero = 1 if self.opset >= 14 and -1 not in parts and self.chance(0.7) else None
        return self.op("Reshape", x, self.vector(*parts), allowzero=allowzero)

    def tamed(self, x: Tensor, limit: float = 8) -> Tensor:
        """`x`, scaled down if its numbers or their errors have grown."""
        if not x.is_float or x.scale.max() <= limit:
            return x
        return self.op("Mul", x, 2.0 ** -np.ceil(np.log2(x.scale.max() / limit)))

    def positive(self, x: Tensor) -> Tensor:
        return self.op("Add", self.op("Abs", x), 1)


def _defined(graph: onnx.GraphProto) -> list[str]:
    names = [each.name for each in graph.input]
    for node in graph.node:
        names += [*node.output, *(name for each in node.attribute for name in _defined(each.g))]
    return names
