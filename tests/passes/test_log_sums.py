import numpy as np
import pytest
from native import Native


def log_sum(b, x, peak_axis=1):
    shifted = b.sub(x, b.reduce("max", x, [peak_axis]))
    return b.apply("log", b.reduce("sum", b.apply("exp", shifted), [1], keepdims=False))


def test_terms_far_below_the_peak_still_count():
    native = Native(log_sum, ("rows", "columns"))
    assert native.program.launches == 1
    for columns in (2, 17, 100):
        x = np.full((3, columns), -20, np.float32)
        x[:, 1] = 10
        (y,) = native.run([x])
        np.testing.assert_allclose(y, np.full(3, (columns - 1) * np.exp(-30)), rtol=1e-5)


def test_ties_infinities_and_empty_rows_are_unchanged():
    native = Native(log_sum, ("rows", "columns"))
    inf, nan = np.inf, np.nan
    rows = [[2, 2, 2], [0, -inf, -inf], [-inf, -inf, -inf], [inf, 0, 1], [nan, 0, 1], [1, 2, 3]]
    with np.errstate(all="ignore"):
        native.check([np.float32(rows)])
        native.check(rows=2, columns=0)


def test_a_sum_that_need_not_hold_the_peak_is_left_alone():
    (y,) = Native(lambda b, x: log_sum(b, x, 0), ("rows", "columns")).run(
        [np.float32([[0, 0], [-40, -40]])]
    )
    assert y == pytest.approx([np.log(2), np.log(2) - 40])
