"""Reads other libraries' blocks: the names of their weights, and how they route.

A block's attributes do not say what its `forward` computes. So it is run, with made-up weights
that bring out every difference, and taken only if it gives what `moe_block` gives.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping

import torch
from torch import Tensor, nn

from anyshape.errors import ModelError, UnsupportedError
from anyshape.ops import moe_block

ROUTER, GATE_UP, DOWN = "gate.weight", "experts.gate_up_proj", "experts.down_proj"
SHARED = (
    *(f"shared_expert.{part}_proj.weight" for part in ("gate", "up", "down")),
    "shared_expert_gate.weight",
)

_TOP_K_NAMES = ("top_k", "num_experts_per_tok")
# Small tokens tell routing rules apart, and large ones meet any clamp. Many equal ones would
# exceed an expert's capacity.
_TOKEN_SCALES = (0.03, 0.1, 0.3, 0.5, 0.7, 1, 1, 1, 1.5, 2, 4, 30, 300)
_EQUAL_TOKENS = 64
_TOLERANCE = 1e-3
_OFFSET = 64  # between the made-up matrices, which overlap so that they take the room of one


def stack_experts(state: MutableMapping[str, Tensor], prefix: str, count: int, span: range) -> None:
    """Stacks the older per-expert matrices in `state`, and keeps only the experts in `span`."""
    for name, parts in (GATE_UP, ("w1", "w3")), (DOWN, ("w2",)):
        keys = [[f"{prefix}experts.{n}.{part}.weight" for part in parts] for n in range(count)]
        if all(key in state for n in span for key in keys[n]):
            state[prefix + name] = torch.stack(
                [torch.cat([state[k] for k in keys[n]]) for n in span]
            )
            for key in (key for own in keys for key in own):
                state.pop(key, None)
        elif len(state.get(prefix + name, ())) == count:
            state[prefix + name] = state[prefix + name][span.start : span.stop]


def trained_weights(block: nn.Module) -> set[str]:
    """The names of the block's weights that need gradients, as they are once stacked."""
    names = {name for name, weight in block.named_parameters() if weight.requires_grad}
    stacks = {"w1.weight": GATE_UP, "w3.weight": GATE_UP, "w2.weight": DOWN}
    return {stacks.get(name.split(".", 2)[-1], name) for name in names}


def routing_of(block: nn.Module) -> tuple[int, bool]:
    """Returns the block's top k, and whether it renormalises. Refuses any other computation."""
    kind = type(block).__name__
    found = (getattr(part, name, None) for part in block.modules() for name in _TOP_K_NAMES)
    if (top_k := next((k for k in found if isinstance(k, int)), None)) is None:
        raise ModelError(f"{kind} is no Mixtral- or Qwen-style block: it has no top_k")
    state = _made_up(block.state_dict())
    if ROUTER not in state or state[ROUTER].ndim != 2:
        raise UnsupportedError(f"{kind} has no matrix {ROUTER}, as Mixtral's and Qwen's blocks do")
    (count, hidden), stacked = state[ROUTER].shape, dict(state)
    stack_experts(stacked, "", count, range(count))
    names = (ROUTER, GATE_UP, DOWN, *(SHARED if SHARED[0] in state else ()))
    if odd := sorted(stacked.keys() ^ set(names)):
        raise UnsupportedError(f"{kind} differs from Mixtral's and Qwen's blocks in {odd[0]}")
    scales = torch.tensor(_TOKEN_SCALES, dtype=torch.float32, device="cpu")
    x = _noise(len(scales) * hidden, seed=1).view(-1, hidden) * scales[:, None]
    x = torch.cat([x, x[5].expand(_EQUAL_TOKENS, -1)])
    theirs = _run(block, state, x)
    weights = [stacked[name].numpy() for name in names]
    for renorm in (True, False):
        options = {"k": top_k, "renorm": renorm, "active_expert_range": (0, count)}
        try:
            ours = torch.from_numpy(moe_block.definition.reference(x.numpy(), *weights, **options))
        except ValueError:  # the matrices are laid out otherwise
            break
        if ((ours - theirs).norm(dim=1) <= _TOLERANCE * ours.norm(dim=1)).all():
            return top_k, renorm
    raise UnsupportedError(
        f"{kind} computes something else than MoELayer: softmax top-{top_k} gating over experts "
        "of the form down(SiLU(gate(x)) * up(x))"
    )


def _noise(count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, generator=generator, dtype=torch.float32, device="cpu")


def _made_up(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns float32 weights of the same shapes, which keep the size of what they multiply."""
    shapes = {name: tensor.shape for name, tensor in state.items()}
    matrices = sum(math.prod(shape[:-2]) for shape in shapes.values())
    largest = max((math.prod(shape[-2:]) for shape in shapes.values()), default=0)
    hidden = max(shapes.get(ROUTER, ())[-1:], default=1)
    noise, first, made = _noise(largest + matrices * _OFFSET, seed=0).div_(hidden**0.5), 0, {}
    for name, shape in shapes.items():
        count, size = math.prod(shape[:-2]), math.prod(shape[-2:])
        made[name] = noise.as_strided((count, size), (_OFFSET, 1), first).view(shape)
        first += count * _OFFSET
    return made


def _run(block: nn.Module, state: dict[str, Tensor], x: Tensor) -> Tensor:
    modes = {part: part.training for part in block.modules()}
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = torch.func.functional_call(block.eval(), state, x[None].clone())
        return (result[0] if isinstance(result, tuple) else result).reshape(x.shape)  # type: ignore[no-any-return]
    except Exception as error:  # another library's block may raise anything
        raise UnsupportedError(
            f"{type(block).__name__} does not map [batch, length, hidden] to the same shape on the "
            f"CPU ({type(error).__name__}: {error})"
        ) from error
    finally:
        for part, mode in modes.items():
            part.training = mode
