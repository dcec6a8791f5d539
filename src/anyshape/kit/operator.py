"""The one definition of an operator, and how it becomes part of a graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from anyshape import dims
from anyshape.dims import Expr, Size
from anyshape.errors import Error
from anyshape.graph import Array, TensorType, Value
from anyshape.kit.declarations import Attribute, Call, Input
from anyshape.kit.kernel import Kernel
from anyshape.loops.listing import listing_of
from anyshape.primitives import GraphBuilder
from anyshape.primitives.control import Fallback, WrittenKernel
from anyshape.tiling.targets import Target


class Operator:
    """Subclass it and pass the class to `register`.

    A definition needs `reference`, and result types from `infer`, `rule` or `body`. It runs
    natively if it has a `kernel` or a `body`; with neither, `reference` is a reported fallback.
    """

    name: ClassVar[str]
    inputs: ClassVar[tuple[Input, ...]]
    attributes: ClassVar[tuple[Attribute, ...]] = ()
    outputs: ClassVar[tuple[str, ...]] = ("result",)
    rule: ClassVar[str | None] = None  # a JSON shape rule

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

    def kernel(self, k: Kernel, call: Call, plan: Any) -> None:
        """Writes `k.results`."""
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


def result_types(definition: Operator, call: Call) -> Sequence[TensorType] | None:
    """From the shape function; None if they are to come from the body."""
    return definition.infer(call)


def expand(
    definition: Operator,
    b: GraphBuilder,
    arguments: Mapping[str, Any],
    target: Target | None = None,
    checked: bool = False,
) -> Sequence[Value]:
    """Adds a call to a graph. `target` is the machine that its tiling plans for."""
    call = validated(definition, b, arguments)
    types = result_types(definition, call)
    if not overrides(definition, "kernel") and (results := definition.body(call)) is not None:
        return results
    if types is None:
        raise Error(f"operator {definition.name} needs `infer`, `rule` or `body`")
    given = [arguments[declared.name] for declared in definition.inputs]
    varying = {name: size for name, size in arguments.items() if isinstance(size, Expr)}
    operands = [*filter(None, given), *map(b.sizes, varying.values())]

    def reference(*arrays: Array) -> Sequence[Array]:
        rest = iter(arrays)
        inputs = [next(rest) if tensor else None for tensor in given]
        attributes = {a.name: arguments[a.name] for a in definition.attributes}
        attributes.update((name, int(next(rest))) for name in varying)
        results = definition.reference(*inputs, **attributes)
        return results if isinstance(results, tuple | list) else (results,)

    if not overrides(definition, "kernel"):
        return b.emit_control(Fallback(tuple(types), (), b.facts.origin, reference), *operands)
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
