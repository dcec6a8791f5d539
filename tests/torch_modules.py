"""Small helpers for the tests that compare with eager PyTorch."""

import torch

import anyshape


class Function(torch.nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.takes_self = bool(parts)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args) if self.takes_self else self.function(*args)


def assert_same(got, wanted, tolerance=1e-4):
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(module, *calls, tolerance=1e-4, compilations=1):
    """Compiles for the first call, and compares every call with the module itself."""
    module = module if isinstance(module, torch.nn.Module) else Function(module)
    model = anyshape.compile(module, calls[0])
    for call in calls:
        args, kwargs = ((), call) if isinstance(call, dict) else (call, {})
        with torch.no_grad():
            assert_same(model(*args, **kwargs), module(*args, **kwargs), tolerance)
    assert model.stats.compilations == compilations
    assert not model.stats.fallbacks
    return model


# Each way in takes a module and an example call.
WAYS = {
    "compile": anyshape.compile,
    "accelerate": lambda module, _, **options: anyshape.accelerate(module, **options),
    "backend": lambda module, _, **options: torch.compile(
        module, backend="anyshape", options=options
    ),
}


def eager(module, *args):
    """The module's own result, even if it has been accelerated."""
    return type(module).forward(module, *args)
