"""The gradient of top-k gating, on torch tensors. The choice of experts is held fixed."""

from __future__ import annotations

from typing import Any


def logits_gradient(grad: Any, logits: Any, expert_idx: Any, **attributes: Any) -> Any:
    wide = logits if logits.element_size() >= 4 else logits.float()
    ids, is_sigmoid = expert_idx.long(), attributes["norm_type"]
    scores = wide.sigmoid() if is_sigmoid else wide.softmax(1)
    chosen, grad = scores.gather(1, ids), grad.to(wide.dtype) * attributes["routed_scaling_factor"]
    if attributes["renorm"] or is_sigmoid:
        total = chosen.sum(1, keepdim=True) + attributes["eps"]
        grad = (grad - (grad * chosen).sum(1, keepdim=True) / total) / total
    terms = grad * chosen * (1 - chosen) if is_sigmoid else grad * chosen
    result = wide.new_zeros(wide.shape).scatter_add(1, ids, terms)
    if not is_sigmoid:
        result = result - scores * terms.sum(1, keepdim=True)
    return result.to(logits.dtype)
