"""The gradients of a grouped GEMM's matrices and biases, on torch tensors, for any group list."""

from __future__ import annotations

from typing import Any

import torch

from anyshape.ops.grouped_gemm.gradient import grouped_matmul_grad
from anyshape.ops.routing.modes import ENDS, SIZES


def sums_by_group(x: Any, y: Any, group_list: Any, kind: int, groups: Any, start: Any) -> Any:
    """`x[rows].T @ y[rows]` for the rows of each group."""
    rows = x.shape[0]
    if kind == ENDS:
        return grouped_matmul_grad(x, y, group_list)
    if kind == SIZES:
        return grouped_matmul_grad(x, y, group_list.clamp(max=rows).cumsum(0))
    # Pairs may name the groups in any order, and one of them twice, so the rows are sorted.
    named, sizes = group_list.long().unbind(1)
    is_listed = (sizes == 0).cumsum(0) == 0
    ends = (sizes.clamp(max=rows) * is_listed).cumsum(0)
    entry = (ends <= torch.arange(rows, device=x.device)[:, None]).sum(1)
    group = torch.cat([named - start, named.new_full((1,), groups)])[entry]
    order = group.argsort(stable=True)
    ends = (group <= torch.arange(groups, device=x.device)[:, None]).sum(1)
    return grouped_matmul_grad(x[order], y[order], ends)
