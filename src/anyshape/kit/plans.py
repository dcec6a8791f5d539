"""An operator's plan for given sizes, as numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anyshape.dims import Facts
from anyshape.errors import Error, InputError, ModelError
from anyshape.graph import TensorType
from anyshape.kit.expansion import validated
from anyshape.kit.operator import attribute_values, overrides
from anyshape.kit.registration import Registered
from anyshape.primitives import GraphBuilder
from anyshape.tiling.stages import Stage
from anyshape.tiling.targets import Target


def plan_for(
    operator: Registered, target: Target, arguments: Mapping[str, Any]
) -> tuple[Any, list[Stage]]:
    """The plan and its checked stages. An input is anything with a `shape` and a `dtype`."""
    definition, b = operator.definition, GraphBuilder(Facts())
    if not overrides(definition, "plan"):
        raise Error(f"operator {definition.name} has no tiling of its own")
    b.facts.origin, given = definition.name, operator.arguments(**arguments)
    named = {
        declared.name: None if x is None else b.input(TensorType(x.dtype, tuple(x.shape)))
        for declared, x in zip(definition.inputs, given, strict=False)
    }
    try:
        call = validated(definition, b, named | attribute_values(definition, given))
        plan = definition.plan(call, target)
    except ModelError as error:
        raise InputError(str(error)) from None
    if any(node.op.binds for node in b.graph.nodes):
        raise InputError(f"the plan of this call of {definition.name} depends on its data")
    stages = list(definition.stages(call, plan))
    if faults := [fault for stage in stages for fault in stage.violations(target)]:
        raise Error(
            f"the plan of {definition.name} for {target.name} is wrong: {'; '.join(faults)}"
        )
    return plan, stages
