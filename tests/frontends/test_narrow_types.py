"""Conversions to float8 and its kin, against ml_dtypes at every tie and on both sides of it."""

import ml_dtypes
import numpy as np
import pytest

from anyshape.dims import Facts
from anyshape.frontends.onnx import narrow_types
from anyshape.primitives import GraphBuilder

NAMES = "8_e4m3fn 8_e4m3fnuz 8_e5m2 8_e5m2fnuz 6_e2m3fn 6_e3m2fn 4_e2m1fn"


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("name", NAMES.split())
def test_floats_round_to_even(name, saturate):
    dtype = np.dtype(getattr(ml_dtypes, f"float{name}"))
    info = ml_dtypes.finfo(dtype)
    exact = np.arange(2**info.bits, dtype=np.uint8).view(dtype).astype(np.float32)
    exact = np.unique(exact[np.isfinite(exact)])
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = exact[-1] * np.float32([1.01, 1.05, 1.1, -1.2, 3, np.inf, -np.inf])
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), beyond])
    b = GraphBuilder(Facts())
    back = narrow_types.decode(b, narrow_types.encode(b, b.constant(x), dtype, saturate))
    expected = (np.clip(x, exact[0], exact[-1]) if saturate else x).astype(dtype)
    np.testing.assert_array_equal(b.evaluate(back), expected.astype(np.float32))
