"""The gradient of MoE routing, on torch tensors: each token gets the sum over its rows."""

from __future__ import annotations

from typing import Any

import torch

from anyshape.ops.unpermute.definition import moe_unpermute


def sum_by_token(rows: Any, row_idx: Any, assignments: Any, row_idx_type: int) -> Any:
    """`assignments` is the shape of `expert_idx`."""
    if row_idx_type:  # it has the assignment of each row, and its -1s go to a spare place
        count = row_idx.shape[0]
        numbers = torch.arange(count, device=row_idx.device)
        row_idx = numbers.new_full((count + 1,), -1).scatter(0, row_idx.long() + 1, numbers)[1:]
    return moe_unpermute(rows, row_idx, rows.new_ones(assignments))
