"""Tests an operator's native code against its reference."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from anyshape.errors import Error
from anyshape.graph import Array
from anyshape.graph.dtypes import is_float
from anyshape.kit import direct
from anyshape.kit.operator import attribute_values, reference_results
from anyshape.kit.registration import Registered
from anyshape.tiling.targets import Target

# Nothing, one, either side of each vector width, and enough for several tasks and threads.
EDGE_SIZES = (0, 1, 2, *(n + d for n in (4, 8, 16, 32, 64) for d in (-1, 0, 1)), 1000, 9001)
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-10}


def check(
    operator: Registered, sizes: Iterable[int] = EDGE_SIZES, target: Target | None = None
) -> int:
    """Runs the operator's `examples` at each size, and returns how many there were.

    Each runs as compiled, and again with every access to memory checked. The plan is for `target`,
    whose buffer limit is enforced. Raises `Error` at the first result that differs.
    """
    definition, random, count = operator.definition, np.random.default_rng(0), 0
    for size in sizes:
        for example in definition.examples(random, size):
            compare(operator, example, target)
            count += 1
    return count


def compare(operator: Registered, example: dict[str, Any], target: Target | None = None) -> None:
    definition, arguments = operator.definition, operator.arguments(**example)
    inputs = arguments[: len(definition.inputs)]
    attributes = attribute_values(definition, arguments)
    expected = reference_results(definition, inputs, attributes)
    call = ", ".join(
        f"{k}={v.dtype}{list(v.shape)}" if hasattr(v, "shape") else f"{k}={v}"
        for k, v in example.items()
    )
    for checked in (True, False):  # a stray access is reported before it can do harm
        results = direct.run(definition, arguments, target, checked)
        parts = (definition.defined(ys, *inputs, **attributes) for ys in (results, expected))
        for name, whole, wanted, got, want in zip(
            definition.outputs, results, expected, *parts, strict=True
        ):
            if fault := _other_type(whole, wanted) or _other_values(got, want):
                raise Error(f"{definition.name}({call}): {name} {fault}")


def _other_type(got: Array, want: Array) -> str:
    if (got.dtype, got.shape) == (want.dtype, want.shape):
        return ""
    return f"is {got.dtype}{list(got.shape)}, but the reference's is {want.dtype}{list(want.shape)}"


def _other_values(got: Array, want: Array) -> str:
    if is_float(want.dtype):
        tolerance = _TOLERANCES[want.dtype.itemsize]
        same = np.isclose(got.astype(float), want.astype(float), tolerance, tolerance, True)
    else:
        same = np.asarray(got == want)
    if same.all():
        return ""
    place = tuple(np.argwhere(~same)[0].tolist())
    return f"has {got[place]} at {list(place)}, where the reference has {want[place]}"
