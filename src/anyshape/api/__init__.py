"""`compile`, `load`, and the model that they return."""

from anyshape.api.entry import compile, load
from anyshape.api.model import Model, Stats
from anyshape.api.variants import TensorInfo

__all__ = ["Model", "Stats", "TensorInfo", "compile", "load"]
