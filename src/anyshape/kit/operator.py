"""The one definition of an operator, and how it becomes part of a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from anyshape import dims
from anyshape.dims import Expr, Size, Symbol
from anyshape.errors import Error, ModelError
from anyshape.frontends.extensions import NodeCall
from anyshape.graph import Array, TensorType, Value
from anyshape.kit.declarations import Attribute, Call, Input
from anyshape.kit.device_kernel import DeviceKernel
from anyshape.kit.kernel import Kernel
from anyshape.loops.listing import listing_of
from anyshape.primitives import GraphBuilder
from anyshape.primitives.control import Fallback, WrittenKernel
from anyshape.rules.graphs import held_to, rule_types
from anyshape.target import intended_device
from anyshape.tiling.stages import Stage
from anyshape.tiling.targets import Target


class Operator:
    """Subclass it and pass the class to `register`.

    A definition needs `reference`. It runs natively if it has a `kernel` or a `body`; with
    neither, `reference` is a reported fallback. Result types come from the first of `infer`,
    `rule`, a rule on the model's node, `body`, and running `reference`.
    """

    name: ClassVar[str]
    inputs: ClassVar[tuple[Input, ...]]
    attributes: ClassVar[tuple[Attribute, ...]] = ()
    outputs: ClassVar[tuple[str, ...]] = ("result",)
    rule: ClassVar[str | None] = None  # a JSON shape rule

    @classmethod
    def parameters(cls) -> list[Input | Attribute]:
        return [*cls.inputs, *cls.attributes]

    @classmethod
    def defaults(cls) -> list[Any]:
        return [None] * len(cls.inputs) + [attribute.default for attribute in cls.attributes]

    def validate(self, call: Call) -> None:
        """States what a call must satisfy, through `call.require`."""

    def infer(self, call: Call) -> Sequence[TensorType] | None:
        """The type of each output."""
        return None

    def reference(self, *inputs: Any, **attributes: Any) -> Any:
        """The outputs in NumPy: an array, or a tuple of them. The call is valid."""
        raise Error(f"operator {self.name} has no reference")

    def body(self, call: Call) -> Sequence[Value] | None:
        """The outputs, made with `call.builder`. A body fuses with its neighbours in a graph."""
        return None

    def plan(self, call: Call, target: Target) -> Any:
        """The tiling: size arithmetic, which runs natively for each call."""
        return None

    def stages(self, call: Call, plan: Any) -> Iterable[Stage]:
        """Describes a plan whose sizes are numbers, for the plan checker and `anyshape tile`."""
        return ()

    def kernel(self, k: Kernel, call: Call, plan: Any) -> None:
        """Writes `k.results`."""
        raise NotImplementedError

    def _device_kernel(self, k: DeviceKernel, call: Call) -> None:
        """Writes `k.results` on a GPU or an NPU. Without it, the body or the reference runs."""
        raise NotImplementedError

    def gradient(
        self, output_gradients: Sequence[Any], *inputs: Any, **attributes: Any
    ) -> Sequence[Any]:
        """One torch tensor or None for each input, given one for each output."""
        raise NotImplementedError

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        """Valid calls, as keyword arguments, that have `size` on some axis. For `check`."""
        raise Error(f"operator {self.name} has no examples")

    def defined(self, results: Sequence[Array], *inputs: Any, **attributes: Any) -> Sequence[Array]:
        """The parts of `results` that must equal the reference's, if some are left undefined."""
        return results


def overrides(definition: Operator, method: str) -> bool:
    return getattr(type(definition), method) is not getattr(Operator, method)


def validated(definition: Operator, b: GraphBuilder, arguments: Mapping[str, Any]) -> Call:
    """`arguments` has a tensor or None for each input, and each attribute parsed."""
    call = Call(b, arguments)
    for declared in definition.inputs:
        tensor = arguments[declared.name]
        if tensor is None:
            call.require(declared.optional, f"input {declared.name} is required")
        elif declared.dtypes:
            allowed = " or ".join(declared.dtypes)
            call.require(
                tensor.dtype.name in declared.dtypes,
                f"the dtype of {declared.name} must be {allowed}, not {tensor.dtype}",
            )
    definition.validate(call)
    return call


def result_types(
    definition: Operator, call: Call, node_rule: str | None = None
) -> Sequence[TensorType] | None:
    """From the first source that gives them; None if they are to come from the body."""
    b, types = call.builder, definition.infer(call)
    inputs = [getattr(call, declared.name) for declared in definition.inputs]
    rule = node_rule if definition.rule is None else definition.rule
    has_body = overrides(definition, "body")
    if rule is not None and (types is None or call._unknown):
        types = rule_types(rule, b, inputs, [declared.dtype for declared in types or ()])
    elif types is None and not has_body:
        types = _trial_types(definition, call)
    if types is not None and len(types) != (count := len(definition.outputs)):
        raise ModelError(f"{b.facts.origin}: there are {count} outputs, but {len(types)} shapes")
    return types


def _trial_types(definition: Operator, call: Call) -> Sequence[TensorType]:
    """The ranks and dtypes that the reference gives on ones. Only a run tells the sizes."""
    operands, reference = _reference_of(definition, call)

    def ones(x: Value) -> Array:
        shape = (size if isinstance(size, int) else 2 for size in call.builder.shape_of(x))
        return np.ones(tuple(shape), x.dtype) if x.constant is None else x.constant

    try:
        with np.errstate(all="ignore"):
            results = reference(*map(ones, operands))
    except Exception as error:  # the reference may need more of its inputs than ones can give
        raise ModelError(
            f"{call.builder.facts.origin}: the operator needs `infer`, `rule` or `body`, since a "
            f"trial of its reference failed ({type(error).__name__}: {error})"
        ) from error
    return [TensorType(y.dtype, tuple(call.unknown_size() for _ in y.shape)) for y in results]


def _reference_of(
    definition: Operator, call: Call
) -> tuple[list[Value], Callable[..., Sequence[Array]]]:
    """The reference as a function of tensors: the inputs, and the attributes that vary."""
    given = [getattr(call, declared.name) for declared in definition.inputs]
    present = [tensor is not None for tensor in given]
    attributes = {a.name: getattr(call, a.name) for a in definition.attributes}
    varying = {name: size for name, size in attributes.items() if isinstance(size, Expr)}

    def reference(*arrays: Array) -> Sequence[Array]:
        rest = iter(arrays)
        inputs = [next(rest) if is_present else None for is_present in present]
        numbers = {name: int(next(rest)) for name in varying}
        results = definition.reference(*inputs, **attributes | numbers)
        return [*map(np.asarray, results if isinstance(results, tuple | list) else (results,))]

    return [*filter(None, given), *map(call.builder.sizes, varying.values())], reference


def expand(
    definition: Operator,
    b: GraphBuilder,
    arguments: Mapping[str, Any],
    target: Target | None = None,
    checked: bool = False,
    node: NodeCall | None = None,
) -> Sequence[Value]:
    """Adds a call to a graph. `target` is the machine that its tiling plans for."""
    call, origin = validated(definition, b, arguments), b.facts.origin
    types = result_types(definition, call, node.rule if node else None)
    device = intended_device.get()
    has_kernel = overrides(definition, "_device_kernel" if device else "kernel")
    if (types is None or not has_kernel) and (results := definition.body(call)) is not None:
        if not has_kernel:
            return results if types is None or _learned(call, types) else held_to(b, results, types)
        types = [result.type for result in results]
    if types is None:
        types = _trial_types(definition, call)
    operands, reference = _reference_of(definition, call)
    learned = _learned(call, types)
    if not has_kernel:
        fallback = Fallback(tuple(types), learned, node.name if node else origin, reference)
        return b.emit_control(fallback, *operands)
    if learned:
        raise ModelError(f"{origin}: a kernel needs all its sizes from `infer`, `rule` or `body`")
    if device:
        definition._device_kernel(on_device := DeviceKernel(call, types, device), call)
        return on_device.emit(reference, operands)
    target = target or Target.named("cpu")
    k = Kernel(b.facts, target, types, checked)
    definition.kernel(k, call, definition.plan(call, target))
    kernel = k._finish()
    workspaces: list[Size] = [dims.product(w.shape) * w.dtype.itemsize for w in k._workspaces]
    buffers = tuple(
        memory._buffer for memory in (*k._operands.values(), *k.results, *k._workspaces)
    )
    sizes = tuple(atom.size for atom in listing_of(kernel).sizes)
    op = WrittenKernel(
        tuple(types), (), kernel, buffers, tuple(workspaces), sizes, len(k._operands), reference
    )
    return b.emit_control(op, *k._operands, *operands)


def _learned(call: Call, types: Sequence[TensorType]) -> tuple[Symbol, ...]:
    sizes = {size for declared in types for size in declared.shape}
    return tuple(symbol for symbol in call._unknown if symbol.size in sizes)
