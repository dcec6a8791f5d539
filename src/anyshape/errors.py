"""The exceptions that anyshape raises."""


class Error(Exception):
    """Base of every error that anyshape raises on purpose."""


class ModelError(Error, ValueError):
    """The model is malformed, or uses something that anyshape does not support."""


class InputError(Error, ValueError):
    """The arrays of one call do not fit the model. The model stays usable."""


class UnsupportedError(ModelError):
    """The model may be valid, but anyshape cannot compile it."""
