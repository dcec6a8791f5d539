"""The one definition of an operator."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from anyshape.dims import Expr
from anyshape.errors import Error, UnsupportedError
from anyshape.graph import Array, TensorType, Value
from anyshape.kit.declarations import Attribute, Call, Input
from anyshape.kit.device_kernel import DeviceKernel
from anyshape.kit.kernel import Kernel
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
    # A promise that `kernel` writes all of its results, and reads only what has been written. Its
    # memory is then not zeroed first, and starts with whatever an earlier call has left.
    writes_everything: ClassVar[bool] = False
    # The places of inputs that a direct call reads in place if their last two axes are swapped.
    _transposable: ClassVar[tuple[int, ...]] = ()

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

    def _device_body(self, call: Call) -> Sequence[Value]:
        """The outputs on a GPU or an NPU, if `body` suits only a CPU."""
        raise NotImplementedError

    def saved_for_gradient(
        self, results: Sequence[Any], *inputs: Any, **attributes: Any
    ) -> Sequence[Any]:
        """What `gradient` gets in place of the inputs: torch tensors, or others such as shapes."""
        return inputs

    def gradient(
        self, output_gradients: Sequence[Any], *inputs: Any, **attributes: Any
    ) -> Sequence[Any]:
        """One torch tensor or None for each input, given one for each output."""
        raise UnsupportedError(f"{self.name} has no gradient: detach its inputs")

    def _in_steps(self, *inputs: Any, **attributes: Any) -> Any:
        """The outputs, from torch operators that have gradients. It runs where those are needed."""
        raise NotImplementedError

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        """Valid calls, as keyword arguments, that have `size` on some axis. For `check`."""
        raise Error(f"operator {self.name} has no examples")

    def defined(self, results: Sequence[Array], *inputs: Any, **attributes: Any) -> Sequence[Array]:
        """The parts of `results` that must equal the reference's, if some are left undefined."""
        return results


def overrides(definition: Operator, method: str) -> bool:
    return getattr(type(definition), method) is not getattr(Operator, method)


def attribute_values(definition: Operator, arguments: Sequence[Any]) -> dict[str, Any]:
    """The attributes among all the arguments of a call, parsed. Symbolic sizes stay as they are."""
    given = zip(definition.attributes, arguments[len(definition.inputs) :], strict=True)
    return {a.name: x if isinstance(x, Expr) else a.parse(x) for a, x in given}


def reference_results(
    definition: Operator, inputs: Sequence[Any], attributes: dict[str, Any]
) -> list[Array]:
    results = definition.reference(*inputs, **attributes)
    return [*map(np.asarray, results if isinstance(results, tuple | list) else (results,))]
