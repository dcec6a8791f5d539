"""Compares a session with onnxruntime's, whatever kinds of inputs and outputs it has."""

import numpy as np
import pytest
from frontends.text_models import reference_session

import anyshape


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert list(got) == list(want)
        assert list(got.values()) == pytest.approx(list(want.values()), rel=1e-4, abs=1e-5)
    elif isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, 1e-4, 1e-5, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def agree(model, *feeds):
    session, peer = anyshape.InferenceSession(model.SerializeToString()), reference_session(model)
    for feed in feeds:
        assert_same(session.run(None, feed), peer.run(None, feed))
    for side in ("get_inputs", "get_outputs"):
        own, theirs = (getattr(each, side)() for each in (session, peer))
        assert [(x.name, x.type, len(x.shape)) for x in own] == [
            (x.name, x.type, len(x.shape)) for x in theirs
        ]
    return session
