import warnings

import pytest
import torch
from torch_modules import WAYS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=WAYS)
def way(request):
    """Each way in, for inference. It is an error to leave anything to PyTorch."""
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "anyshape leaves")
        yield WAYS[request.param]
