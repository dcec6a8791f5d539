"""The NumPy reference of MoE routing."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.graph import Array
from anyshape.ops.routing.modes import COPY, ENDS, PAIRS, STATIC


def _selection(expert_idx: Array, attributes: dict[str, Any]) -> tuple[Array, Array, int, int]:
    """The selected assignments in order, their experts, and the range of experts."""
    start, end = attributes["active_expert_range"] or (0, attributes["expert_num"])
    experts = expert_idx.ravel()
    selected = np.flatnonzero((start <= experts) & (experts < end))
    order = selected[np.argsort(experts[selected], kind="stable")]
    return order, experts[order], start, end


def route(
    x: Array, expert_idx: Array, scale: Array | None, offset: Array | None, **attributes: Any
) -> tuple[Array, ...]:
    order, experts, start, end = _selection(expert_idx, attributes)
    counts = np.bincount(experts - start, minlength=end - start).astype(np.int64)
    rows = np.arange(len(order))
    most = attributes["active_num"]
    shape = [min(most, expert_idx.size) if most > 0 else expert_idx.size]
    if attributes["drop_pad_mode"]:
        shape = [end, attributes["expert_capacity"]]
        place = rows - (np.cumsum(counts) - counts)[experts]
        order, experts, place = (array[place < shape[1]] for array in (order, experts, place))
        rows = experts * shape[1] + place
    row_idx = np.full(expert_idx.size, -1, np.int32)
    if attributes["row_idx_type"]:
        row_idx[rows] = order
    else:
        row_idx[order] = rows

    total = int(np.prod(shape))
    order, experts, rows = (array[rows < total] for array in (order, experts, rows))
    tokens = order // max(expert_idx.shape[1], 1)
    values, scales = _quantised(x, tokens, experts - start, scale, offset, attributes["quant_mode"])
    expanded = np.zeros((total, x.shape[1]), values.dtype)
    expanded_scale = np.zeros(total, np.float32)
    expanded[rows], expanded_scale[rows] = values, scales
    return (
        expanded.reshape(*shape, x.shape[1]),
        row_idx,
        _counts(counts, start, attributes),
        expanded_scale,
    )


def _quantised(
    x: Array, tokens: Array, experts: Array, scale: Any, offset: Any, mode: int
) -> tuple[Array, Any]:
    if mode == COPY:
        return x[tokens], 0 if scale is None else scale[tokens]
    y = x[tokens].astype(np.float32)
    if mode == STATIC:
        y, step = y * scale + offset, 0
    else:
        y = y if scale is None else y * scale[experts if len(scale) > 1 else 0]
        step = np.fmax.reduce(np.abs(y), 1, initial=0) / np.float32(127)
        with np.errstate(invalid="ignore"):
            y /= np.where(step > 0, step, np.inf).astype(np.float32)[:, None]
    return np.clip(np.rint(np.nan_to_num(y)), -128, 127).astype(np.int8), step


def _counts(counts: Array, start: int, attributes: dict[str, Any]) -> Array:
    kind = attributes["expert_tokens_num_type"]
    if not attributes["expert_tokens_num_flag"]:
        return counts[:0]
    if kind != PAIRS:
        return np.cumsum(counts) if kind == ENDS else counts
    pairs, used = np.zeros((attributes["expert_num"], 2), np.int64), np.flatnonzero(counts)
    pairs[: len(used)] = np.stack([used + start, counts[used]], 1)
    return pairs
