"""Draws samples from OpInfo, PyTorch's database of operators, and makes a module of each."""

import random
from dataclasses import dataclass

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

DTYPES = ("float32", "bfloat16", "int64")
OPERATORS = {info.full_name: info for info in database.op_db}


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

    @property
    def info(self):
        return OPERATORS[self.name]

    def module(self):
        return Applied(self.info.op, (self.args, self.kwargs))

    def tensors(self):
        found = []
        _mapped((self.args, self.kwargs), found.append)
        return tuple(found)

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"

        args, kwargs = pytree.tree_map_only(torch.Tensor, brief, (self.args, self.kwargs))
        return f"#{self.number} {args} {kwargs or ''}".replace("'", "")


def pairs():
    """Each operator with each of the dtypes that it has on the CPU."""
    return [
        (name, dtype)
        for name, info in OPERATORS.items()
        for dtype in DTYPES
        if getattr(torch, dtype) in info.supported_dtypes("cpu")
    ]


def draw(name, dtype, seed, count):
    torch.manual_seed(seed)
    given = OPERATORS[name].sample_inputs("cpu", getattr(torch, dtype), set_seed=False)
    samples = [Sample(name, n, (s.input, *s.args), s.kwargs) for n, s in enumerate(given)]
    return random.Random(f"{name} {dtype} {seed}").sample(samples, min(count, len(samples)))
