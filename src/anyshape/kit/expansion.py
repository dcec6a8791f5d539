"""Expands a call of an operator into a graph: as its body, a fallback or an `OperatorCall`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anyshape.dims import Expr, Symbol
from anyshape.errors import ModelError
from anyshape.frontends.extensions import NodeCall
from anyshape.graph import Array, TensorType, Value
from anyshape.kit.declarations import Call
from anyshape.kit.device_kernel import DeviceKernel
from anyshape.kit.kernel import Kernel
from anyshape.kit.operator import Operator, overrides, reference_results
from anyshape.primitives import GraphBuilder
from anyshape.primitives.control import Fallback, OperatorCall
from anyshape.rules.graphs import held_to, rule_types
from anyshape.tiling.targets import KernelTarget


def expand(
    definition: Operator,
    b: GraphBuilder,
    arguments: Mapping[str, Any],
    node: NodeCall | None = None,
) -> Sequence[Value]:
    """Returns the call's results. The choice of a kernel waits for the pass that has the target."""
    call, origin = validated(definition, b, arguments), b.facts.origin
    types = result_types(definition, call, node.rule if node else None)
    name = node.name if node else origin
    if not any(
        overrides(definition, each) for each in ("kernel", "_device_kernel", "_device_body")
    ):
        return _without_kernel(definition, call, types, name)
    if types is None:
        results = definition.body(call)
        types = _trial_types(definition, call) if results is None else [y.type for y in results]
    if _learned(call, types):
        raise ModelError(f"{origin}: a kernel needs all its sizes from `infer`, `rule` or `body`")
    operands, reference = _reference_of(definition, call)
    tensors = [each.name for each in definition.inputs if arguments[each.name] is not None]
    declared = tuple(types)

    def lower(b: GraphBuilder, operands: Sequence[Value], target: KernelTarget) -> Sequence[Value]:
        call = Call(b, {**arguments, **dict(zip(tensors, operands, strict=False))})
        if target.device and overrides(definition, "_device_kernel"):
            on_device = DeviceKernel(call, declared, target.device)
            definition._device_kernel(on_device, call)
            return on_device.emit(reference, operands)
        if target.device and overrides(definition, "_device_body"):
            return definition._device_body(call)
        if not target.device and overrides(definition, "kernel"):
            tiling = target.tiling
            if overrides(definition, "_device_kernel"):  # which alone can follow an NPU's plan
                tiling = replace(tiling, buffer_is_cache=True)
            k = Kernel(b.facts, tiling, declared, target.checks_bounds)
            k._zeroes = not definition.writes_everything
            definition.kernel(k, call, definition.plan(call, tiling))
            return k._emit(b, reference, operands)
        return _without_kernel(definition, call, declared, name)

    op = OperatorCall(declared, (), name, reference, lower, (definition, arguments))
    return b.emit_control(op, *operands)


def _without_kernel(
    definition: Operator, call: Call, types: Sequence[TensorType] | None, name: str
) -> Sequence[Value]:
    """Emits the operator's body, or else its reference as a fallback called `name`."""
    b = call.builder
    if (results := definition.body(call)) is not None:
        return results if types is None or _learned(call, types) else held_to(b, results, types)
    if types is None:
        types = _trial_types(definition, call)
    operands, reference = _reference_of(definition, call)
    return b.emit_control(Fallback(tuple(types), _learned(call, types), name, reference), *operands)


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
        return reference_results(definition, inputs, attributes | numbers)

    return [*filter(None, given), *map(call.builder.sizes, varying.values())], reference


def _learned(call: Call, types: Sequence[TensorType]) -> tuple[Symbol, ...]:
    sizes = {size for declared in types for size in declared.shape}
    return tuple(symbol for symbol in call._unknown if symbol.size in sizes)
