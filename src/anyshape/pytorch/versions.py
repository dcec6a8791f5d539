"""The releases of torch that capture is tested with. It builds on Dynamo's private modules."""

from __future__ import annotations

import warnings

from anyshape.errors import Error

OLDEST, NEWEST = (2, 11), (2, 13)


def check_version(version: str) -> None:
    """Refuses an older torch. A newer one may well work, and its user cannot always go back."""
    release = tuple(map(int, version.split(".")[:2]))
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    if release < OLDEST:
        raise Error(
            f"compiling PyTorch models needs torch {oldest} or later, and this is {version}: "
            "upgrade torch, or export the model to ONNX"
        )
    if release > NEWEST:
        warnings.warn(
            f"anyshape is tested with torch {oldest} to {newest}, and this is {version}. "
            f"If compiling fails, upgrade anyshape or install 'torch=={newest}.*'",
            stacklevel=2,
        )
