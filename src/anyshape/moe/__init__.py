"""A mixture-of-experts layer for torch, whole or spread over processes. It imports torch."""

from anyshape.moe.layer import MoELayer
from anyshape.moe.parallel import ExpertParallel, expert_range

__all__ = ["ExpertParallel", "MoELayer", "expert_range"]
