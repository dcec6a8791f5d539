"""`compile`, and the model that it returns."""

from anyshape.api.entry import compile
from anyshape.api.model import Model, Stats
from anyshape.api.variants import TensorInfo

__all__ = ["Model", "Stats", "TensorInfo", "compile"]
