"""Draws samples from OpInfo, PyTorch's database of operators, and makes a module of each."""

import math
import random
from dataclasses import dataclass

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

DTYPES = ("float32", "bfloat16", "int64")
OPERATORS = {info.full_name: info for info in database.op_db}
_FLOATS = [0, 1e-30, 1e-4, 0.1, 0.5, 1, 2, 2.5, 3, 30, 100, 1e4, 1e20, 3e38, math.inf, math.nan]
_INTEGERS = [0, 1, 2, 3, 7, 63, 64, 1000, 2**31, 2**53 + 1, 2**63 - 1]


def _unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


# OpInfo seeds the generator inside each random operator, which no tracer can follow.
database.wrapper_set_seed = _unseeded


class Applied(torch.nn.Module):
    """A sample's tensors are the inputs, and its other arguments are constants."""

    def __init__(self, function, arguments):
        super().__init__()
        self.function = function
        self.template = _mapped(arguments, lambda _: torch.Tensor)

    def forward(self, *tensors):
        args, kwargs = _filled(self.template, list(tensors))
        return self.function(*args, **kwargs)


def _mapped(value, change):
    if isinstance(value, dict):
        return {key: _mapped(entry, change) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_mapped(entry, change) for entry in value])
    return change(value) if torch.is_tensor(value) else value


def _filled(value, tensors):
    if isinstance(value, dict):
        return {key: _filled(entry, tensors) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_filled(entry, tensors) for entry in value])
    return tensors.pop(0) if value is torch.Tensor else value


@dataclass
class Sample:
    name: str
    number: int
    args: tuple
    kwargs: dict
    has_gradients: bool = False

    @property
    def info(self):
        return OPERATORS[self.name]

    def module(self):
        return Applied(self.info.op, (self.args, self.kwargs))

    def tensors(self):
        found = []
        _mapped((self.args, self.kwargs), found.append)
        return tuple(x.detach().requires_grad_(x.requires_grad) for x in found)

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"

        args, kwargs = pytree.tree_map_only(torch.Tensor, brief, (self.args, self.kwargs))
        return f"#{self.number} {args} {kwargs or ''}".replace("'", "")


def pairs(gradients=False):
    """Each operator with each of the dtypes that it has on the CPU."""
    return [
        (name, dtype)
        for name, info in OPERATORS.items()
        for dtype in DTYPES
        if getattr(torch, dtype)
        in (info.supported_backward_dtypes if gradients else info.supported_dtypes)("cpu")
        and (info.supports_autograd or not gradients)
    ]


def draw(name, dtype, seed, count, special=False, gradients=False):
    torch.manual_seed(seed)
    given = OPERATORS[name].sample_inputs("cpu", getattr(torch, dtype), gradients, set_seed=False)
    samples = [
        Sample(name, n, (s.input, *s.args), s.kwargs, gradients) for n, s in enumerate(given)
    ]
    if special:
        samples = [_with_special_numbers(s) for s in samples if _is_filled(s.args[0])]
    return random.Random(f"{name} {dtype} {seed}").sample(samples, min(count, len(samples)))


def _is_filled(x):
    return torch.is_tensor(x) and x.layout == torch.strided and x.numel() > 3


def _with_special_numbers(sample):
    """An elementwise operator gets all pairs of them. Others get a few that are not finite."""
    x, *rest = sample.args
    numbers = torch.tensor(_FLOATS if x.is_floating_point() else _INTEGERS).to(x.dtype)
    numbers = torch.cat([numbers, -numbers])
    if isinstance(sample.info, database.BinaryUfuncInfo):
        divides = not x.is_floating_point() and sample.info.rhs_make_tensor_kwargs.get(
            "exclude_zero"
        )
        x, rest[0] = numbers[:, None].clone(), numbers[numbers != 0] if divides else numbers
    elif isinstance(sample.info, database.UnaryUfuncInfo):
        x = numbers
    elif x.is_floating_point():
        strange = torch.tensor([math.nan, math.inf, -math.inf], dtype=x.dtype)
        x = torch.where(torch.rand(x.shape) < 0.1, strange[torch.randint(3, x.shape)], x)
    return Sample(sample.name, sample.number, (x, *rest), sample.kwargs, sample.has_gradients)
