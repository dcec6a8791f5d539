"""The modes of MoE routing, decoded from a call's attributes."""

from __future__ import annotations

from typing import NamedTuple

from anyshape import kit

COPY, STATIC, DYNAMIC = -1, 0, 1  # the values of `quant_mode`
ENDS, SIZES, PAIRS = range(3)  # those of `expert_tokens_num_type`, and of `group_list_type`


class Modes(NamedTuple):
    start: int  # the first expert that is selected
    experts: int  # the number of selected experts
    counts: int | None  # the format of the counts, if they are wanted

    @classmethod
    def of(cls, call: kit.Call) -> Modes:
        start, end = call.active_expert_range or (0, call.expert_num)
        counts = call.expert_tokens_num_type if call.expert_tokens_num_flag else None
        return cls(start, end - start, counts)
