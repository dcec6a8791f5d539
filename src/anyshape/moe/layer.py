"""`MoELayer`: a Mixtral-style mixture-of-experts block that runs as one compiled program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from anyshape.errors import InputError, ModelError, UnsupportedError
from anyshape.moe.program import compile_for_cpu, compile_for_gpu
from anyshape.pytorch.tensors import as_array
from anyshape.pytorch.watch.weights import WeightWatch
from anyshape.runtime.cuda.arrays import torch_on
from anyshape.runtime.dtypes import numpy_dtype
from anyshape.runtime.system.cores import default_threads

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_ROUTER, _GATE_UP, _DOWN = "gate.weight", "experts.gate_up_proj", "experts.down_proj"
_CPU = torch.device("cpu")


class MoELayer(nn.Module):
    """Softmax top-k gating over SwiGLU experts, for inference on a CPU or a GPU.

    Its parameters have the names and shapes of transformers' `MixtralSparseMoeBlock`. With an
    `active_expert_range` it holds only those experts, and returns their part of the sum.
    """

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
    ) -> None:
        super().__init__()
        span = (0, num_experts) if active_expert_range is None else tuple(active_expert_range)
        if min(hidden_size, intermediate_size) < 1:
            raise ModelError("hidden_size and intermediate_size must be at least 1")
        if not 1 <= top_k <= num_experts:
            raise ModelError(f"top_k must be 1 to {num_experts}, not {top_k}")
        if len(span) != 2 or not 0 <= span[0] < span[1] <= num_experts:
            raise ModelError(f"active_expert_range must be a part of [0, {num_experts}): {span}")
        if threads is not None and threads < 1:
            raise ModelError(f"threads must be at least 1, not {threads}")
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.top_k, self.active_expert_range = num_experts, top_k, span
        self.threads = threads or default_threads()
        self.gate, self.experts = nn.Module(), nn.Module()
        with torch.inference_mode(False):  # inference tensors have no version counter
            for name, shape in self._shapes().items():
                owner, _, own_name = name.partition(".")
                parameter = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
                self.get_submodule(owner).register_parameter(own_name, parameter)
        self._compiled: _Compiled | None = None

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], top_k: int, **options: Any) -> Self:
        """Copies a block's weights, stacked or as `experts.N.w1`, `w2` and `w3`."""
        router, down = state.get(_ROUTER), state.get(_DOWN)
        if down is None:
            down = next((x for name, x in state.items() if name.endswith(".w2.weight")), None)
        if router is None or down is None or router.ndim != 2:
            raise ModelError(f"a block's state has {_ROUTER}, and {_DOWN} or experts.N.w2.weight")
        options.setdefault("dtype", down.dtype)
        layer = cls(router.shape[1], down.shape[-1], len(router), top_k, **options)
        try:
            layer.load_state_dict(state)
        except RuntimeError as error:
            raise ModelError(str(error)) from None
        return layer.eval()

    @classmethod
    def from_block(cls, block: nn.Module, **options: Any) -> Self:
        """Copies the weights of a `MixtralSparseMoeBlock`."""
        top_k, probe = getattr(block, "top_k", None), torch.linspace(-3, 3, 7)
        if top_k is None:
            raise ModelError(f"{type(block).__name__} is no Mixtral-style block: it has no top_k")
        for activation in (getattr(part, "act_fn", None) for part in block.modules()):
            if activation and not torch.allclose(activation(probe), nn.functional.silu(probe)):
                raise UnsupportedError(f"the experts' activation must be SiLU, not {activation}")
        if not all(getattr(part, "norm_topk_prob", True) for part in block.modules()):
            raise UnsupportedError("the block must renormalise its top-k weights")
        return cls.from_state_dict(block.state_dict(), top_k, **options)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Maps `[..., hidden_size]` to the same shape and dtype."""
        if isinstance(hidden_states, Tensor) and hidden_states.is_cuda:
            return self._on_gpu(hidden_states)
        tokens = self._tokens(hidden_states)
        result = self._current().run(tokens)
        return result.view(hidden_states.shape).to(hidden_states.dtype)

    def refresh(self) -> None:
        """Drops the packed weights. Call it only after a write that the layer cannot detect."""
        self._compiled = None

    def _on_gpu(self, x: Tensor) -> Tensor:
        """Runs on a GPU. Weights are inputs, read in place, so equal shapes share a program."""
        self._check_input(x, x.device)
        self._check(weights := self._weights(), x.device)
        arrays, tensors = torch_on(x.device), (x.detach().reshape(-1, self.hidden_size), *weights)
        program = compile_for_gpu(
            arrays.gpu,
            tuple(numpy_dtype(tensor.dtype) for tensor in tensors),
            tuple(self._shapes().values()),
            self.top_k,
            self.active_expert_range[0],
        )
        (result,) = program.run_with(arrays, list(map(arrays.dense, tensors)))
        return result.view(x.shape)  # type: ignore[no-any-return]

    def _tokens(self, x: Tensor) -> Tensor:
        """A valid input as a float32 matrix."""
        self._check_input(x, _CPU)
        return x.detach().reshape(-1, self.hidden_size).float().contiguous()

    def _check_input(self, x: Tensor, device: torch.device) -> None:
        if not isinstance(x, Tensor) or x.dtype not in _DTYPES or x.device != device:
            given = f"{x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
            raise InputError(
                f"MoELayer takes float32, float16 or bfloat16 on the CPU or a GPU, not {given}"
            )
        if x.ndim == 0 or x.shape[-1] != self.hidden_size:
            raise InputError(f"the last axis must be {self.hidden_size} long: {list(x.shape)}")
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self._weights())):
            raise UnsupportedError("MoELayer has no backward pass: call it under torch.no_grad()")

    def _current(self) -> _Compiled:
        weights, compiled = self._weights(), self._compiled
        settings = self.top_k, self.active_expert_range[0], self.threads
        if compiled is None or not compiled.is_for(weights, settings):
            self._compiled = compiled = None  # free the old packed weights before repacking
            self._check(weights, _CPU)
            self._compiled = compiled = _Compiled(weights, settings)
        return compiled

    def _weights(self) -> Any:
        return self.gate.weight, self.experts.gate_up_proj, self.experts.down_proj

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        start, end = self.active_expert_range
        hidden, width = self.hidden_size, self.intermediate_size
        return {
            _ROUTER: (self.num_experts, hidden),
            _GATE_UP: (end - start, 2 * width, hidden),
            _DOWN: (end - start, hidden, width),
        }

    def _check(self, weights: Sequence[Tensor], device: torch.device) -> None:
        for (name, shape), weight in zip(self._shapes().items(), weights, strict=True):
            if weight.shape != shape:
                raise ModelError(f"{name} must have shape {list(shape)}, not {list(weight.shape)}")
            if weight.dtype not in _DTYPES or weight.device != device:
                raise UnsupportedError(
                    f"{name} must be float32, float16 or bfloat16 on {device}, as the input is, "
                    f"not {weight.dtype} on {weight.device}"
                )
            if weight.is_inference() and device == _CPU:
                raise UnsupportedError(
                    f"{name} was made under torch.inference_mode(), so changes to it cannot be "
                    "seen: make or convert the layer outside it"
                )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Stacks the older per-expert matrices, and keeps only this layer's experts."""
        start, end = self.active_expert_range
        for name, parts in (_GATE_UP, ("w1", "w3")), (_DOWN, ("w2",)):
            keys = [
                [f"{prefix}experts.{expert}.{part}.weight" for part in parts]
                for expert in range(self.num_experts)
            ]
            if all(key in state_dict for own in keys[start:end] for key in own):
                found = [[state_dict.pop(key, None) for key in own] for own in keys]
                state_dict[prefix + name] = torch.stack(list(map(torch.cat, found[start:end])))
            elif len(state_dict.get(prefix + name, ())) == self.num_experts:
                state_dict[prefix + name] = state_dict[prefix + name][start:end]
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_compiled": None}  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        names = "hidden_size intermediate_size num_experts top_k active_expert_range".split()
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class _Compiled:
    """A program, and a watch on the weights that it packed."""

    def __init__(self, weights: Sequence[Tensor], settings: tuple[int, int, int]) -> None:
        self._key, self._watch = (settings, *map(id, weights)), WeightWatch(weights)
        router, gate_up, down = map(as_array, weights)
        self._program = compile_for_cpu(router, gate_up, down, *settings)

    def run(self, tokens: Tensor) -> Tensor:
        return torch.from_numpy(self._program.run([tokens.numpy()])[0])

    def is_for(self, weights: Sequence[Tensor], settings: tuple[int, int, int]) -> bool:
        return (settings, *map(id, weights)) == self._key and not self._watch.has_changed()
