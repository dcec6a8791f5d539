"""Serializes a functional FX graph of ATen operators as plain data."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from anyshape.errors import UnsupportedError
from anyshape.frontends.aten.fallbacks import FALLBACK
from anyshape.frontends.aten.lowering import is_supported
from anyshape.frontends.aten.program import Graph, Node
from anyshape.frontends.extensions import DOMAIN
from anyshape.pytorch.capture import strided
from anyshape.pytorch.capture.fallbacks import (
    OperatorCall,
    fallback_arguments,
    is_lowered,
    is_random,
    may_fall_back,
)
from anyshape.pytorch.capture.layouts import hint
from anyshape.pytorch.capture.sizes import SizeWriter
from anyshape.pytorch.capture.stand_ins import STAND_INS

_DTYPES = frozenset(
    ["bool", "bfloat16", "float16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
# A result's dtype is on its node, and nothing else of these has a meaning here.
_DROPPED_TYPES = re.compile("ScalarType|Layout|Device|MemoryFormat|Generator")
_DROPPED_NAMES = ("dtype", "layout", "memory_format", "pin_memory", "non_blocking")
# Some of torch's decompositions end in its `prims`. These take the arguments of an ATen operator.
_PRIMS = {
    **{
        name: name
        for name in "abs neg sign signbit sqrt rsqrt exp exp2 expm1 log log1p log2 log10 sin cos "
        "tan tanh erf erfc floor ceil round trunc reciprocal maximum minimum atan2 bitwise_not "
        "scalar_tensor full cat clone squeeze".split()
    },
    **{name: f"{name}.Tensor" for name in "mul eq ne lt le gt ge fmod remainder".split()},
    **{f"bitwise_{name}": f"bitwise_{name}.Tensor" for name in ("and", "or", "xor")},
    "where": "where.self", "pow": "pow.Tensor_Tensor", "transpose": "permute", "rev": "flip",
    "view_of": "alias", "convert_element_type": "_to_copy", "sum": "sum.dim_IntList",
}  # fmt: skip
_ASSERTIONS = ("_assert_scalar", "_assert_async", "sym_constrain_range")
_ON_NUMBERS = ("number.", *_ASSERTIONS)
_OFFSET = torch.ops.aten.sym_storage_offset.default
_BUILT_IN = ("aten", "prims", "profiler")
_LAYOUT_QUERIES = ("sym_stride.int", "sym_storage_offset")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARIES = (
    *(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__)),
    contextlib.__file__,
    "<",  # generated code
)


def operator_name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        full: str = target._name.removeprefix("aten::").removeprefix(f"{STAND_INS}::")
        if full in ("squeeze.dim", "squeeze.dims"):
            return "squeeze"
        return _PRIMS.get(full.removeprefix("prims::"), full) if "prims::" in full else full
    name: str = getattr(target, "__name__", str(target))
    if target is operator.getitem or isinstance(target, torch._ops.HigherOrderOperator):
        return name
    return f"number.{name.strip('_').removeprefix('sym_')}"


def dtype_name(tensor: torch.Tensor, owner: str, may_be_complex: bool = False) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    is_known = name in _DTYPES or (may_be_complex and name in ("complex64", "complex128"))
    if not is_known or tensor.layout != torch.strided or tensor.is_nested:
        kind = name if not is_known else "nested" if tensor.is_nested else "sparse"
        raise UnsupportedError(f"{owner}: {kind} tensors are not supported")
    return name


def user_line(trace: str) -> str:
    """The innermost frame outside torch and this package, as " at model.py:12"."""
    frames = [frame for frame in _FRAME.findall(trace) if not frame[0].startswith(_LIBRARIES)]
    return f" at {os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else ""


def live_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """The calls that a result, an assertion or a write depends on, in order."""
    needed, about_offsets = set[fx.Node](), _about_offsets(module)
    for node in reversed(module.graph.nodes):
        is_root = node.op == "output" or (_has_effect(node) and node not in about_offsets)
        if is_root or node in needed:
            needed.update([node, *node.all_input_nodes])
    return (node for node in module.graph.nodes if node in needed and node.op == "call_function")


def has_effects(module: fx.GraphModule) -> bool:
    return any(map(_has_effect, live_nodes(module)))


def draws_random_numbers(module: fx.GraphModule) -> bool:
    """Whether a second run may differ. A custom operator need not declare that it is random."""
    graphs = (m for m in module.modules() if isinstance(m, fx.GraphModule))
    targets = (node.target for graph in graphs for node in live_nodes(graph))
    return any(
        is_random(target) or target.namespace not in ("aten", "prims")
        for target in targets
        if isinstance(target, torch._ops.OpOverload) and not is_supported(operator_name(target))
    )


def _about_offsets(module: fx.GraphModule) -> set[fx.Node]:
    """Where data decides the start of a slice, torch asserts things of its place in memory."""
    found: set[fx.Node] = set()
    for node in module.graph.find_nodes(op="call_function", target=_OFFSET):
        waiting = [node]
        while waiting:
            found.add(number := waiting.pop())
            users = (user for user in number.users if user not in found)
            waiting += [u for u in users if operator_name(u.target).startswith(_ON_NUMBERS)]
    return found


def _has_effect(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        name = operator_name(node.target)
        # The schemas of these norms do not tell that they update their statistics.
        writes = node.target._schema.is_mutable or name in ("batch_norm", "instance_norm")
        # A draw moves the generator, and an operator without results is there to raise.
        return (
            writes
            or name.startswith(_ASSERTIONS)
            or (not is_supported(name) and is_random(node.target))
            or name == "_linalg_check_errors"
            or not (node.target._schema.returns or node.target.namespace in _BUILT_IN)
        )
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _results_read(node: fx.Node) -> set[Any] | None:
    """The positions that are read of a node with several results. None stands for all."""
    if all(user.target is operator.getitem for user in node.users):
        return {user.args[1] for user in node.users if user.users}
    return None


def _is_table(node: fx.Node) -> bool:
    """Whether it makes a tensor from constants alone, as a window function does."""
    target = node.target
    if node.all_input_nodes or not isinstance(target, torch._ops.OpOverload):
        return False
    is_pure = target.namespace == "aten" and not is_random(target)
    return is_pure and torch.is_tensor(node.meta.get("val"))


class GraphWriter:
    """The caller says what each placeholder is, and then asks for the results."""

    def __init__(self, module: fx.GraphModule, weights: dict[str, torch.Tensor]) -> None:
        self.graph = Graph(parameters=[], nodes=[], results=[])
        self._module, self._weights = module, weights
        self._references: dict[fx.Node, Any] = {}
        self._sizes = SizeWriter(self._references, self.add)

    def parameter(self, node: fx.Node, is_number: bool = False) -> None:
        self.graph["parameters"].append(node.name)
        given = {"value": node.name}
        self._references[node] = self.add("item", [given], [None]) if is_number else given

    def weight(self, node: fx.Node, name: str, tensor: torch.Tensor) -> None:
        if node.users and tensor.is_complex():
            self.weight(node, name, torch.view_as_real(tensor))
            dtypes: list[str | None] = [dtype_name(tensor, name, may_be_complex=True)]
            self.alias(node, self.add("view_as_complex", [self.encode(node)], dtypes, name))
        elif node.users:
            # Tied weights are one constant.
            name = next((old for old, other in self._weights.items() if other is tensor), name)
            self._weights[name] = tensor
            origin = f"weight '{name}'"
            self._references[node] = self.add(
                "weight", [name], [dtype_name(tensor, origin)], origin
            )

    def size(self, size: int | torch.SymInt) -> Any:
        """Computes a size from those of the values so far."""
        return self._sizes.computed(size, "an input")

    def alias(self, node: fx.Node, meaning: Any) -> None:
        self._references[node] = meaning

    def add(self, op: str, args: list[Any], dtypes: list[str | None], origin: str = "") -> Any:
        name = str(len(self.graph["nodes"]))
        self.graph["nodes"].append(Node(name=name, op=op, args=args, dtypes=dtypes, origin=origin))
        return {"value": name}

    def write_calls(self) -> list[Any]:
        """Returns what the FX graph returns."""
        for node in live_nodes(self._module):
            self._write(node)
        (returned,) = self._module.graph.output_node().args
        return list(returned) if isinstance(returned, list | tuple) else [returned]

    def _write(self, node: fx.Node) -> None:
        target: Any = node.target
        op, traced = operator_name(target), node.meta.get("val")
        origin = _describe(node, op)
        if target is operator.getitem and isinstance(whole := self.encode(node.args[0]), list):
            self.alias(node, whole[cast(int, node.args[1])])
        elif target is torch.ops.higher_order.with_effects:
            self.alias(node, self._with_effects(node))
        elif op == "prims::_make_token":
            self.alias(node, None)
        elif not isinstance(target, torch._ops.OpOverload):
            self.alias(node, self._node(op, node.args, traced, origin))
        elif not is_supported(op) and _is_table(node):
            with _disable_current_modes():
                table = target(*node.args, **node.kwargs)
            self.weight(node, f"constant.{len(self._weights)}", table)
        elif op in _LAYOUT_QUERIES:
            self.alias(node, self._sizes.computed(node.meta["val"], origin))
        else:
            call = OperatorCall(target, node.args, node.kwargs, traced, _results_read(node))
            self.alias(node, self._operator(call, op, origin))

    def _with_effects(self, node: fx.Node) -> list[Any]:
        """torch orders effects by a token. Fallbacks run in order anyway, so it passes through."""
        token, target, *args = cast(Any, node.args)
        op, (_, *traced) = operator_name(target), node.meta["val"]
        if not isinstance(target, torch._ops.OpOverload):
            raise UnsupportedError(f"{_describe(node, op)} is not supported")
        is_single = len(target._schema.returns) <= 1
        call = OperatorCall(target, args, node.kwargs, traced[0] if is_single else traced, None)
        results = self._fallback(call, _describe(node, op))
        return [self.encode(token), *([results] if is_single else results)]

    def _operator(self, call: OperatorCall, op: str, origin: str) -> Any:
        if call.target.namespace == DOMAIN:
            return self._node(op, self._kit_arguments(call), call.traced, origin)
        args: list[Any] = [
            value
            for a, value in call.arguments
            if a.name not in _DROPPED_NAMES and not _DROPPED_TYPES.search(str(a.real_type))
        ]
        if op == "squeeze":
            args = [args[0], *_squeezed(args[0].meta["val"], *args[1:])]
        elif op in strided.OPERATORS:
            return strided.write(self, self._sizes, op, args, origin)
        if not is_lowered(call, op, args) and may_fall_back(call):
            return self._fallback(call, origin)
        return self._node(op, args, call.traced, origin)

    def _node(self, op: str, args: Sequence[Any], traced: Any, origin: str) -> Any:
        results = traced if isinstance(traced, list | tuple) else [traced]
        dtypes = [dtype_name(x, origin, True) if torch.is_tensor(x) else None for x in results]
        return self.add(op, self.encode(args), dtypes, origin)

    def _fallback(self, call: OperatorCall, origin: str) -> Any:
        """Returns the results in their structure. Those that nothing reads are None."""
        results, structure = pytree.tree_flatten(call.results_read())
        dtypes = [dtype_name(x, origin, True) if torch.is_tensor(x) else None for x in results]
        args = fallback_arguments(call, results, self.encode, self._sizes)
        whole = self.add(FALLBACK, args, dtypes, origin)
        parts = [
            None if x is None else self.add("getitem", [whole, place], [dtype], origin)
            for place, (x, dtype) in enumerate(zip(results, dtypes, strict=True))
        ]
        found = pytree.tree_unflatten(parts, structure)
        return list(found) if isinstance(found, list | tuple) else found

    def _kit_arguments(self, call: OperatorCall) -> list[Any]:
        inputs, attributes = [], {}
        for argument, value in call.arguments:
            kind = argument.real_type
            kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
            if kind.kind() in ("TensorType", "SymIntType"):
                inputs.append(value)
            elif value is not None:
                attributes[argument.name] = self.encode(value)
        return [inputs, {"attributes": attributes}]

    def permuted(self, node: fx.Node, order: list[int]) -> Any:
        dtype = dtype_name(node.meta["val"], node.name, may_be_complex=True)
        return self.add("permute", [self.encode(node), order], [dtype], _describe(node, "permute"))

    def encode(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            if value.op == "get_attr" and value not in self._references:
                self._attribute(value)
            return self._references[value]
        if isinstance(value, list | tuple):
            return list(map(self.encode, value))
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if isinstance(value, complex):
            numbers = self.encode([value.real, value.imag])
            parts = [self.add("scalar_tensor", [number], ["float64"]) for number in numbers]
            return self.add("complex", parts, ["complex128"])
        if value is None or isinstance(value, int | float | str | dict):
            return value
        return str(value)  # no operator that has a lowering takes such an argument

    def _attribute(self, node: fx.Node) -> None:
        found = operator.attrgetter(str(node.target))(self._module)
        if isinstance(found, torch.Tensor):
            self.weight(node, f"constant.{len(self._weights)}", found)
        elif isinstance(found, fx.GraphModule):
            inner = GraphWriter(found, self._weights)
            for placeholder in found.graph.find_nodes(op="placeholder"):
                inner.parameter(placeholder)
            inner.graph["results"] = inner.encode(inner.write_calls())
            self.alias(node, {"graph": inner.graph})
        else:
            self.alias(node, str(found))


def _squeezed(x: torch.Tensor, dim: Sequence[int] | int | None = None) -> list[list[int]]:
    """Returns the axes that squeeze removes, and those that were asked for but stay."""
    asked = range(x.ndim) if dim is None or not x.ndim else [dim] if isinstance(dim, int) else dim
    axes = [axis % x.ndim for axis in asked]
    return [[a for a in axes if (hint(x.shape[a]) == 1) == goes] for goes in (True, False)]


def _describe(node: fx.Node, op: str) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = re.sub(r"^(L\[.*?\]|function)(.*\.__self__)?\.?", "", paths[-1]) if paths else ""
    name = f"{path}/{node.name}" if path else node.name
    place = user_line(node.meta.get("stack_trace") or "")
    return f"node '{name}' ({op.removeprefix('prims::')}){place}"
