"""The ONNX importer's walk: resolves names, inlines functions and calls each node's converter."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import onnx

from anyshape.dims import Facts, Size, eq, ne
from anyshape.errors import Error, ModelError, SizeTooLongError, UnsupportedError
from anyshape.frontends import extensions
from anyshape.frontends.onnx import custom, functions, reference
from anyshape.frontends.onnx.context import RULE, NodeContext
from anyshape.frontends.onnx.functions import canonical_domain, opset_versions
from anyshape.frontends.onnx.ordering import describe, subgraphs, topological_sort
from anyshape.frontends.onnx.registry import Convert, Entry, Results, Strings, find_converter
from anyshape.frontends.onnx.strings import convert_with_strings, strings_of
from anyshape.frontends.onnx.tensors import TensorReader, numpy_dtype
from anyshape.graph import Array, TensorType, Value
from anyshape.graph.dtypes import INT64
from anyshape.primitives import GraphBuilder, build_if
from anyshape.primitives.regions import RanksDifferError

Attributes = Mapping[str, onnx.AttributeProto]

# Each fork converts the rest of a graph twice.
_MOST_FORKS = 16
# A Loop converts its body until the sizes of its states settle, and nested ones multiply that.
_MOST_CONVERSIONS = 2048


class ModelContext:
    """What all scopes of one conversion share."""

    def __init__(self, proto: onnx.ModelProto, read: TensorReader, will_run: bool = True) -> None:
        self.proto, self.read, self._will_run = proto, read, will_run
        self.opsets = opset_versions(proto.opset_import)
        self.inputs: dict[str, Value] = {}
        self.unrounded: dict[Value, Value] = {}  # see `NodeContext.rounded`
        self.ones: Set[str] = frozenset()
        self.choices: set[str] = set()
        self.forks_left = _MOST_FORKS
        self.uses_extensions = self.kv_cache_appends = False
        self._functions = {
            (canonical_domain(f.domain), f.name, f.overload): f for f in proto.functions
        }

    @functools.cached_property
    def _codes(self) -> dict[str, int]:
        return {string: code for code, string in enumerate(strings_of(self.proto))}

    def codes(self, strings: Array) -> Array:
        return np.array([self._codes[x] for x in strings.flat], INT64).reshape(strings.shape)

    def is_one(self, facts: Facts, size: Size) -> bool:
        """Whether a size that decides a rank is 1. Each answer has a program of its own."""
        if (verdict := facts.prove(eq(size, 1))) is not None:
            return verdict
        self.choices.add(choice := str(facts.simplify(size)))
        relation = eq if choice in self.ones else ne
        facts.choose(relation(size, 1), "a rank depends on whether a size is 1", choice)
        return choice in self.ones

    def function_of(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        if not self._functions:
            return None
        return self._functions.get((canonical_domain(node.domain), node.op_type, node.overload))

    def converter_of(self, node: onnx.NodeProto, opset: int) -> Convert | None:
        """Finds a node's converter.

        In order, it tries a definition, a reference implementation, a standard body and a shape
        rule.
        """
        domain, name = canonical_domain(node.domain), node.op_type
        if domain == extensions.DOMAIN and (extension := extensions.find_extension(name)):
            self.uses_extensions = True
            return functools.partial(custom.convert_extension, extension)
        if entry := find_converter(domain, name, opset):
            return entry.convert
        if schema := functions.find_schema(domain, name, opset):
            if (domain, name) in reference.OPERATORS:
                return reference.run_reference
            if functions.has_body(schema):
                return expand_standard_body
        if not self._will_run and any(attribute.name == RULE for attribute in node.attribute):
            return custom.convert_by_rule_alone
        return None


def expand_standard_body(n: NodeContext) -> Results:
    """Converts a node through the function that ONNX defines its operator by."""
    schema = functions.find_schema(canonical_domain(n.proto.domain), n.op_type, n.opset)
    assert schema is not None
    inputs = [n.optional(position) for position in range(len(n.inputs))]
    try:
        body = functions.standard_body(schema, n.opset, n.resolved_proto(), inputs)
    except onnx.shape_inference.InferenceError as error:
        raise ModelError(f"{n.facts.origin}: {error}") from None
    if not body.node:
        n.unsupported("this combination of inputs and attributes")
    return n.scope.expand(body, n, names_nodes=False)


class Scope:
    """The names of one graph or function body. A subgraph also sees those around it."""

    def __init__(
        self,
        model: ModelContext,
        builder: GraphBuilder,
        opsets: Mapping[str, int],
        arguments: Attributes | None = None,
        names_nodes: bool = True,
    ) -> None:
        self.model, self.builder = model, builder
        self.values: ChainMap[str, Entry | None] = ChainMap()
        self._opsets = opsets
        self._arguments = arguments or {}  # the attributes of the call, in a function body
        self._names_nodes = names_nodes  # errors inside a standard body blame the node it defines
        self._conversions: Counter[tuple[str, ...]] | None = None  # within one outermost subgraph

    def opset_of(self, domain: str) -> int:
        return self._opsets.get(canonical_domain(domain), 1)

    def attributes_of(self, node: onnx.NodeProto) -> Attributes:
        given = (
            (a.name, self._arguments.get(a.ref_attr_name) if a.ref_attr_name else a)
            for a in node.attribute
        )
        return {name: attribute for name, attribute in given if attribute is not None}

    def convert_graph(self, graph: onnx.GraphProto) -> list[Entry | None]:
        """Converts `graph`, whose inputs must be in `values`, and returns its outputs."""
        stored: list[tuple[str, onnx.TensorProto | onnx.SparseTensorProto]] = [
            *((tensor.name, tensor) for tensor in graph.initializer),
            *((tensor.values.name, tensor) for tensor in graph.sparse_initializer),
        ]
        for name, tensor in stored:
            if name in self.values.maps[0]:
                continue
            if isinstance(tensor, onnx.TensorProto) and tensor.data_type == onnx.TensorProto.STRING:
                codes = self.model.codes(self.model.read.strings(tensor))
                self.values[name] = Strings(self.builder.constant(codes))
            else:
                self.values[name] = value = self._stored(tensor)
                value.name = value.name or name
        self._convert_nodes(graph.node, [info.name for info in graph.output])
        return [self._look_up(info.name, f"graph '{graph.name}'") for info in graph.output]

    def _stored(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Value:
        if isinstance(tensor, onnx.TensorProto) and self.model.read.skips(tensor):
            dtype = numpy_dtype(tensor.data_type, f"tensor '{tensor.name}'")
            *_, outermost = self.builder.lineage()
            return outermost.input(TensorType(dtype, tuple(tensor.dims)), tensor.name)
        return self.builder.constant(self.model.read(tensor))

    def subgraph(
        self, graph: onnx.GraphProto, builder: GraphBuilder, inputs: Sequence[Entry | None] = ()
    ) -> list[Entry | None]:
        """Converts a branch or loop body with `builder`, and returns its outputs."""
        origin = builder.facts.origin
        if len(graph.input) != len(inputs):
            raise ModelError(f"{origin}: the body has {len(graph.input)} inputs, not {len(inputs)}")
        names = (info.name for info in graph.input)
        inner = self._nested(builder, dict(zip(names, inputs, strict=True)))
        inner._conversions = counts = self._conversions or Counter()
        identity = (origin, graph.name, *(info.name for info in graph.output))
        counts[identity] += 1
        if counts[identity] > _MOST_CONVERSIONS:
            raise UnsupportedError(f"{origin}: the loops around it are nested too deeply")
        outputs = inner.convert_graph(graph)
        builder.facts.origin = origin
        return outputs

    def expand(
        self, function: onnx.FunctionProto, n: NodeContext, names_nodes: bool = True
    ) -> Results:
        n.expect(len(n.inputs) <= len(function.input), "there are more inputs than it takes")
        opsets = {**self._opsets, **opset_versions(function.opset_import)}
        arguments = {**{a.name: a for a in function.attribute_proto}, **self.attributes_of(n.proto)}
        inner = Scope(self.model, self.builder, opsets, arguments, names_nodes)
        inner._conversions = self._conversions
        inner.values.update(dict.fromkeys(function.input))
        inner.values.update(zip(function.input, n.inputs, strict=False))
        origin = n.facts.origin
        inner._convert_nodes(function.node, function.output)
        n.facts.origin = origin
        return [inner.values.get(name) for name in function.output]

    def call(
        self, op_type: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> Value:
        inner = Scope(self.model, self.builder, {"": onnx.defs.onnx_opset_version()})
        node = onnx.helper.make_node(op_type, ["x"] * len(inputs), ["y"], **attributes)
        result = inner._convert(node, inputs)[0]
        assert isinstance(result, Value)
        return result

    def _look_up(self, name: str, reader: str) -> Entry | None:
        try:
            return self.values[name] if name else None
        except KeyError:
            raise ModelError(f"{reader}: nothing defines '{name}'") from None

    def _convert_nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> None:
        facts = self.builder.facts
        ordered = topological_sort(nodes, self.values.maps[0])
        for index, node in enumerate(ordered):
            if self._names_nodes:
                facts.origin = describe(node)
            origin = facts.origin
            inputs = [self._look_up(name, origin) for name in node.input]
            try:
                results = self._convert(node, inputs)
            except RanksDifferError as error:
                if node.op_type != "If":
                    raise
                facts.origin = origin
                assert isinstance(inputs[0], Value)
                test = self.builder.item(inputs[0])
                if self.model.forks_left > 0:
                    with contextlib.suppress(RanksDifferError):
                        self._fork(test, ordered[index:], outputs, error)
                        return
                facts.origin = origin
                self.model.is_one(facts, test)  # the ranks never meet again: one branch a program
                results = self._convert(node, inputs)
            for position, name in enumerate(node.output):
                if name and position >= len(results):
                    raise ModelError(f"{origin}: there is no output {position}")
                if name:
                    self.values[name] = results[position]

    def _fork(
        self,
        test: Size,
        rest: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        error: RanksDifferError,
    ) -> None:
        """Converts `rest`, an If and all that follows it, once for each branch.

        PyTorch exports `squeeze(dim)` as an If on the size, so the ranks differ for a few nodes.
        """
        self.model.forks_left -= 1
        made = {name for node in rest for name in node.output}
        names = [name for name in outputs if name in made]

        def finish(builder: GraphBuilder) -> list[Value]:
            inner = self._nested(builder, {})
            inner._convert_nodes(rest, names)
            results = [value for name in names if isinstance(value := inner.values[name], Value)]
            if len(results) < len(names):
                raise error
            return results

        self.values.update(zip(names, build_if(self.builder, test, finish, finish), strict=True))

    def _nested(self, builder: GraphBuilder, values: dict[str, Entry | None]) -> Scope:
        inner = Scope(self.model, builder, self._opsets, self._arguments, self._names_nodes)
        inner.values, inner._conversions = self.values.new_child(values), self._conversions
        return inner

    def _convert(
        self, node: onnx.NodeProto, inputs: Sequence[Entry | None]
    ) -> Sequence[Entry | None]:
        n = NodeContext(self, node, inputs)
        origin = n.facts.origin
        if function := self.model.function_of(node):
            results = self.expand(function, n)
        elif convert := self.model.converter_of(node, n.opset):
            try:
                has_strings = any(isinstance(x, Strings) for x in inputs)
                results = convert_with_strings(convert, n) if has_strings else convert(n)
            except SizeTooLongError as error:
                raise UnsupportedError(f"{origin}: {error}") from None
            except Error:
                raise
            except (IndexError, ValueError, ArithmeticError) as error:
                # Converters index and unpack by the ranks and lengths that a valid node has.
                types = ", ".join(str(x.type) for x in inputs if isinstance(x, Value))
                raise ModelError(f"{origin}: it is malformed for {types} ({error})") from error
        else:
            n.unsupported(f"the operator {n.op_type}")
        results = [results] if isinstance(results, Entry) else results
        # The kit has already given the rule its turn.
        if n.has(RULE) and (function or node.domain != extensions.DOMAIN):
            is_body = function is not None or next(subgraphs(node), None) is not None
            return custom.with_node_rule(n, results, is_body)
        return results
