"""anyshape: compile a tensor graph once, run it at any shape."""

from anyshape.errors import Error, InputError, ModelError

__all__ = ["Error", "InputError", "ModelError"]
