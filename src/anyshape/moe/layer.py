"""`MoELayer`: a Mixtral- or Qwen-style mixture-of-experts block, run as one compiled program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from anyshape.compiler import checked_precision
from anyshape.errors import InputError, ModelError, UnsupportedError
from anyshape.graph import Array, TensorType
from anyshape.kit.torch_operator import is_watched
from anyshape.moe.blocks import (
    DOWN,
    GATE_UP,
    ROUTER,
    SHARED,
    routing_of,
    stack_experts,
    trained_weights,
)
from anyshape.moe.program import (
    WEIGHTS_OF,
    Part,
    Routing,
    compile_for_gpu,
    compile_frozen,
    compile_live,
)
from anyshape.ops.experts.definition import MoeBlock
from anyshape.pytorch.tensors import as_array, span_bytes, version_of
from anyshape.runtime.cuda.arrays import torch_on
from anyshape.runtime.dtypes import numpy_dtype
from anyshape.runtime.system.cores import default_threads

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CPU = torch.device("cpu")


class MoELayer(nn.Module):
    """Softmax top-k gating over SwiGLU experts, on a CPU or a GPU.

    Its parameters have the names and shapes of transformers' Mixtral and Qwen blocks. With an
    `active_expert_range` it holds only those experts, and returns their part of the sum. A shared
    expert belongs to the range that starts at 0.
    """

    # For a layer that was pickled without them.
    norm_topk_prob, shared_intermediate_size, frozen, precision = True, 0, False, "full"

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        active_expert_range: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        threads: int | None = None,
        norm_topk_prob: bool = True,
        shared_intermediate_size: int = 0,
        frozen: bool = False,
        precision: str = "full",
    ) -> None:
        super().__init__()
        span = (0, num_experts) if active_expert_range is None else tuple(active_expert_range)
        if min(hidden_size, intermediate_size) < 1:
            raise ModelError("hidden_size and intermediate_size must be at least 1")
        if shared_intermediate_size < 0:
            raise ModelError("shared_intermediate_size cannot be negative")
        if not 1 <= top_k <= num_experts:
            raise ModelError(f"top_k must be 1 to {num_experts}, not {top_k}")
        if len(span) != 2 or not 0 <= span[0] < span[1] <= num_experts:
            raise ModelError(f"active_expert_range must be a part of [0, {num_experts}): {span}")
        if threads is not None and threads < 1:
            raise ModelError(f"threads must be at least 1, not {threads}")
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.top_k, self.active_expert_range = num_experts, top_k, span
        self.threads = threads or default_threads()
        self.norm_topk_prob, self.frozen = bool(norm_topk_prob), bool(frozen)
        self.precision = checked_precision(precision)
        self.shared_intermediate_size = 0 if span[0] else shared_intermediate_size
        with torch.inference_mode(False):  # inference tensors have no version counter
            for name, shape in self._shapes().items():
                owner: nn.Module = self
                *path, own_name = name.split(".")
                for step in path:
                    if not hasattr(owner, step):
                        owner.add_module(step, nn.Module())
                    owner = owner.get_submodule(step)
                parameter = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
                owner.register_parameter(own_name, parameter)
        self._packed: _Packed | None = None

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], top_k: int, **options: Any) -> Self:
        """Copies a block's weights, stacked or as `experts.N.w1`, `w2` and `w3`."""
        router, down = state.get(ROUTER), state.get(DOWN)
        if down is None:
            down = next((x for name, x in state.items() if name.endswith(".w2.weight")), None)
        if router is None or down is None or router.ndim != 2:
            raise ModelError(f"a block's state has {ROUTER}, and {DOWN} or experts.N.w2.weight")
        if SHARED[0] in state:
            if "norm_topk_prob" not in options:
                raise ModelError("Qwen's blocks may or may not renormalise: pass norm_topk_prob")
            options.setdefault("shared_intermediate_size", len(state[SHARED[0]]))
        options.setdefault("dtype", down.dtype)
        layer = cls(router.shape[1], down.shape[-1], len(router), top_k, **options)
        try:
            layer.load_state_dict(state)
        except RuntimeError as error:
            raise ModelError(str(error)) from None
        return layer.eval()

    @classmethod
    def from_block(cls, block: nn.Module, **options: Any) -> Self:
        """Copies a block that computes what this layer does, and refuses any other.

        The weights that the block trains need gradients here too, unless `frozen` or rounded.
        """
        top_k, renorm = routing_of(block)
        options = {"norm_topk_prob": renorm, **options}
        layer = cls.from_state_dict(block.state_dict(), top_k, **options)
        for name in () if layer._is_packed() else trained_weights(block) & layer._shapes().keys():
            layer.get_parameter(name).requires_grad_()
        return layer

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Maps `[..., hidden_size]` to the same shape and dtype."""
        x, is_tensor = hidden_states, isinstance(hidden_states, Tensor)
        if is_tensor and (torch.compiler.is_compiling() or type(x) is not Tensor or is_watched()):
            return self._as_operator(x)
        if is_tensor and self._needs_gradients(x):
            self._check_training(x.device)
            return self._as_operator(x)
        if is_tensor and x.is_cuda:
            return self._on_gpu(x)
        tokens = self._tokens(x)
        result: Tensor = self._runner()(tokens)
        return result.view(x.shape).to(x.dtype)

    def refresh(self) -> None:
        """Makes a frozen layer pack its weights again, after a write that torch does not count."""
        self._packed = None

    def _as_operator(self, x: Tensor) -> Tensor:
        """Runs as one operator, which tracers can record, and which has gradients."""
        self._check_input(x, x.device)
        weights = [
            *self._weights(),
            *[None] * (0 if self.shared_intermediate_size else len(SHARED)),
        ]
        routing = self.num_experts, self.top_k, self.norm_topk_prob, list(self.active_expert_range)
        result: Tensor = torch.ops.anyshape.moe_block(
            x.reshape(-1, self.hidden_size), *weights, *routing
        )
        return result.view(x.shape)

    def _on_gpu(self, x: Tensor) -> Tensor:
        self._check_input(x, x.device)
        arrays, weights = torch_on(x.device), self._checked_weights(x.device)
        if self.precision != "full":
            raise UnsupportedError(
                f"on a GPU, MoELayer multiplies in its weights' dtype and takes no precision "
                f"{self.precision!r}: for the tensor cores, convert it with .half()"
            )
        program = compile_for_gpu(
            arrays.gpu, numpy_dtype(x.dtype), _types(weights), self._routing()
        )
        tokens, *taken = map(arrays.dense, (x.detach().reshape(-1, self.hidden_size), *weights))
        table = np.array([weight.address for weight in taken], np.int64)
        result: Tensor = program.run_with(arrays, [tokens, table])[0]
        return result.view(x.shape)

    def _tokens(self, x: Tensor) -> Tensor:
        """A valid input as a float32 matrix."""
        self._check_input(x, _CPU)
        return x.reshape(-1, self.hidden_size).float().resolve_neg().contiguous()

    def _check_input(self, x: Tensor, device: torch.device) -> None:
        if not isinstance(x, Tensor) or x.dtype not in _DTYPES or x.device != device:
            given = f"{x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
            raise InputError(
                f"MoELayer takes float32, float16 or bfloat16 on the CPU or a GPU, not {given}"
            )
        if x.ndim == 0 or x.shape[-1] != self.hidden_size:
            raise InputError(f"the last axis must be {self.hidden_size} long: {list(x.shape)}")

    def _needs_gradients(self, x: Tensor) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self._weights()))

    def _check_training(self, device: torch.device) -> None:
        self._checked_weights(device)
        if self.precision != "full":
            raise UnsupportedError(
                f"MoELayer has no gradients at the precision {self.precision!r}: call it under "
                "torch.no_grad(), or leave the precision at 'full'"
            )

    def _is_packed(self) -> bool:
        return self.frozen or self.precision != "full"

    def _runner(self, part: Part = MoeBlock) -> Callable[..., Any]:
        """Returns the part as a function of dense tensors on the CPU, for the current weights."""
        weights, settings = self._checked_weights(_CPU), (self._routing(), self.threads)
        if not self._is_packed():
            self._packed = None
            dense = [weight.resolve_neg().contiguous() for weight in weights[WEIGHTS_OF[part]]]
            return functools.partial(_run, compile_live(part, _types(dense), *settings), dense)
        if any(weight.is_inference() for weight in weights):
            raise UnsupportedError(
                "torch counts no changes to weights made under torch.inference_mode(): make or "
                "convert a frozen layer outside it"
            )
        key = (
            settings,
            self.precision,
            [(version_of(w), w.dtype, w.stride(), w.is_neg()) for w in weights],
        )
        packed = self._packed
        if packed is None or packed.key != key:
            self._packed = packed = _Packed(key, weights, {})  # which frees the old copy first
        if part not in packed.programs:
            arrays = list(map(as_array, weights[WEIGHTS_OF[part]]))
            packed.programs[part] = compile_frozen(part, arrays, *settings, self.precision)
        return functools.partial(_run, packed.programs[part], [])

    def _routing(self) -> Routing:
        span = tuple(self.active_expert_range)
        return Routing(self.num_experts, self.top_k, self.norm_topk_prob, span)

    def _weights(self) -> list[Tensor]:
        own: Any = self
        weights = [own.gate.weight, own.experts.gate_up_proj, own.experts.down_proj]
        if self.shared_intermediate_size:
            expert = own.shared_expert
            parts = expert.gate_proj, expert.up_proj, expert.down_proj, own.shared_expert_gate
            weights += [part.weight for part in parts]
        return weights

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        start, end = self.active_expert_range
        hidden, width = self.hidden_size, self.intermediate_size
        shapes = {
            ROUTER: (self.num_experts, hidden),
            GATE_UP: (end - start, 2 * width, hidden),
            DOWN: (end - start, hidden, width),
        }
        if width := self.shared_intermediate_size:
            shared = (width, hidden), (width, hidden), (hidden, width), (1, hidden)
            shapes.update(zip(SHARED, shared, strict=True))
        return shapes

    def _checked_weights(self, device: torch.device) -> list[Tensor]:
        """Returns aliases of the weights, which keep their memory alive."""
        weights = [weight.detach() for weight in self._weights()]
        for (name, shape), weight in zip(self._shapes().items(), weights, strict=True):
            if weight.shape != shape:
                raise ModelError(f"{name} must have shape {list(shape)}, not {list(weight.shape)}")
            if weight.dtype not in _DTYPES or weight.device != device:
                raise UnsupportedError(
                    f"{name} must be float32, float16 or bfloat16 on {device}, as the input is, "
                    f"not {weight.dtype} on {weight.device}"
                )
            if not _is_in_memory(weight):
                raise UnsupportedError(f"{name} must be a plain, dense tensor with all its memory")
        return weights

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Keeps only this layer's part of a whole block."""
        span = range(*self.active_expert_range)
        stack_experts(state_dict, prefix, self.num_experts, span)
        for name in SHARED if span.start else ():
            state_dict.pop(prefix + name, None)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_packed": None}  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        names = "hidden_size intermediate_size num_experts top_k active_expert_range".split()
        names += ["norm_topk_prob", "shared_intermediate_size", "frozen", "precision"]
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class _Packed(NamedTuple):
    key: Any
    weights: Sequence[Tensor]  # alive, so that no other tensor can come to have their addresses
    programs: dict[Part, Any]


def _is_in_memory(weight: Tensor) -> bool:
    """Subclasses keep their numbers elsewhere, and sharding frees a weight's storage."""
    if type(weight) is not Tensor or weight.layout != torch.strided:
        return False
    needed = weight.storage_offset() * weight.element_size() + span_bytes(weight)
    return bool(needed <= weight.untyped_storage().nbytes())


def _types(weights: Sequence[Tensor]) -> tuple[TensorType, ...]:
    return tuple(TensorType(numpy_dtype(weight.dtype), tuple(weight.shape)) for weight in weights)


def _run(program: Any, live: Sequence[Tensor], *given: Tensor) -> Any:
    inputs: list[Array] = list(map(as_array, given))
    if live:
        inputs.append(np.array([weight.data_ptr() for weight in live], np.int64))
    results = list(map(torch.from_numpy, program.run(inputs)))
    return results if len(results) > 1 else results[0]
