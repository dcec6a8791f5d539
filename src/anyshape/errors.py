"""The exceptions that anyshape raises."""

import contextlib
from collections.abc import Iterator


def printable(text: str) -> str:
    """Names come from the model, and must neither break a line nor drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Error(Exception):
    """Base of every error that anyshape raises on purpose."""


class ModelError(Error, ValueError):
    """The model is malformed, or uses something that anyshape does not support."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(Error, ValueError):
    """The arrays of one call do not fit the model. The model stays usable."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ChangedFileError(ModelError):
    """A model's file is needed again, and is no longer the one that was compiled."""


class UnsupportedError(ModelError):
    """The model may be valid, but anyshape cannot compile it."""


class SizeTooLongError(UnsupportedError):
    """A size expression has outgrown its limit."""


@contextlib.contextmanager
def refusing_excess() -> Iterator[None]:
    """Blames the model for running out of stack or memory."""
    try:
        yield
    except RecursionError:
        what = "nests its subgraphs, its functions or its size arithmetic too deeply"
        raise UnsupportedError(f"the model {what}") from None
    except MemoryError as error:
        detail = f": {error}" if str(error) else ""
        raise UnsupportedError(f"compiling takes more memory than there is{detail}") from None
    except SizeTooLongError as error:
        raise UnsupportedError(str(error)) from None
