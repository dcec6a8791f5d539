"""anyshape tile"""

from __future__ import annotations

import contextlib
import itertools
import json
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Argument, Option

from anyshape.cli import options
from anyshape.cli.reporting import print_json, print_table
from anyshape.errors import Error, ModelError

if TYPE_CHECKING:
    from anyshape.kit import Stage, Target
    from anyshape.kit.registration import Registered


def tile(
    name: Annotated[
        str | None, Argument(metavar="[OP]", help="Without one, the operators are listed.")
    ] = None,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="NAME=VALUE...",
            help="Inputs as 100x8 or 100x8:float16, and attributes as JSON.",
        ),
    ] = None,
    target: Annotated[str, Option(help="cpu, ascend910b, ascend910_93 or ascend950.")] = "cpu",
    cores: Annotated[
        int | None, Option(min=1, max=4096, help="Instead of the target's own.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Print an operator's tiling: tile scatter_mean_grad grad_out=465 index=9999 count=465 dim=0"""
    from anyshape import kit
    from anyshape.kit.plans import plan_for
    from anyshape.kit.registration import find

    if name is None:
        _list_operators(as_json)
        return
    operator, machine = find(name), kit.Target.named(target, cores)
    plan, stages = plan_for(
        operator, machine, dict(_argument(operator, text) for text in arguments or ())
    )
    workspace = getattr(plan, "workspace_bytes", 0)
    reports = [_report(stage, machine) for stage in stages if stage.shares.cores]
    if as_json:
        print_json({"target": vars(machine), "workspace_bytes": workspace, "stages": reports})
        return
    print(
        f"{machine.name}: {machine.cores} cores, {machine.budget:,} bytes of buffer each; "
        f"workspace {workspace:,} bytes"
    )
    for report in reports:
        buffers = ", ".join(f"{label} {size:,}" for label, size in report["buffers"].items())
        print(f"\n{report['name']}: {report['units']:,} units on {len(report['cores'])} cores")
        print(f"buffer use {report['buffer_bytes'] / machine.budget:.0%}: {buffers or 'none'}")
        rows = []
        for core, alike in itertools.groupby(enumerate(report["cores"]), lambda pair: pair[1]):
            first, *rest = (number for number, _ in alike)
            tasks = " + ".join(f"{count:,} of {length:,}" for length, count in core["tasks"])
            rows.append([f"{first}-{rest[-1]}" if rest else str(first), core["units"], tasks])
        print_table(["cores", "units each", "tasks"], rows)
    if not reports:
        print("The result is empty, so nothing is launched.")


def _list_operators(as_json: bool) -> None:
    from anyshape.frontends.extensions import find_extension
    from anyshape.kit.registration import registered

    with contextlib.suppress(ModelError):  # a package that is broken adds nothing to the list
        find_extension("")  # which none has, so every package is asked
    operators = [
        {
            "name": name,
            "inputs": [each.name for each in operator.definition.inputs],
            "attributes": [each.name for each in operator.definition.attributes],
        }
        for name, operator in sorted(registered.items())
    ]
    if as_json:
        print_json({"operators": operators})
    else:
        rows = ([x["name"], " ".join(x["inputs"]), " ".join(x["attributes"])] for x in operators)
        print_table(["operator", "inputs", "attributes"], rows)


def _argument(operator: Registered, text: str) -> tuple[str, Any]:
    import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")

    from anyshape.kit import TensorType

    name, _, value = text.partition("=")
    declared = next((x for x in operator.definition.inputs if x.name == name), None)
    try:
        if declared is None:
            return name, json.loads(value)
        sizes, _, dtype = value.partition(":")
        shape = tuple(int(size) for size in sizes.split("x") if sizes)
        if min(shape, default=0) < 0:
            raise ValueError("a size cannot be negative")
        return name, TensorType(np.dtype(dtype or (*declared.dtypes, "float32")[0]), shape)
    except (TypeError, ValueError) as error:
        raise Error(f"cannot read the argument '{text}': {error}") from None


def _report(stage: Stage, target: Target) -> dict[str, Any]:
    buffers = {label: target.aligned(size) for label, size in stage.buffers.items() if size}
    cores = [
        {"units": end - first, "tasks": sorted(stage.tasks(first, end).items(), reverse=True)}
        for first, end in stage.runs()
    ]
    figures = {"units": stage.units, "buffer_bytes": target.allocated(*buffers.values())}
    return {"name": stage.name, **figures, "buffers": buffers, "cores": cores}
