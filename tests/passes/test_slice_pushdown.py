import numpy as np
import pytest
from native import Native, launched, weights

from anyshape import dims
from anyshape.loops import MatmulKernel


def layer(b, x):
    heads = b.transpose(
        b.reshape(b.matmul(x, weights(b, 32, 32)), (*x.shape[:2], 2, 16)), (0, 2, 1, 3)
    )
    others = b.transpose(
        b.reshape(b.matmul(x, weights(b, 32, 32)), (*x.shape[:2], 2, 16)), (0, 2, 1, 3)
    )
    mixed = b.matmul(b.softmax(b.matmul(heads, b.moveaxis(others, 2, 3)), [3]), others)
    x = b.add(x, b.reshape(b.transpose(mixed, (0, 2, 1, 3)), x.shape))
    return b.matmul(b.apply("tanh", b.sub(x, b.mean(x, [2]))), weights(b, 32, 48))


def last_rows(native):
    return str(launched(native.program, MatmulKernel)[-1].row.extent)


PICKS = {
    "batch": lambda b, y: b.gather(y, b.constant(np.int64(-1)), 1),
    "2*batch": lambda b, y: b.slice(y, 1, 1, 2),
    "seq": lambda b, y: b.slice(y, 0, 1, 1),
    "batch*seq": lambda b, y: [b.slice(y, 1, 0, 1), b.slice(y, 1, 1, 1)],
}


@pytest.mark.parametrize("rows", PICKS)
def test_only_the_picked_rows_are_multiplied(rows):
    def build(b, x):
        b.facts.require(dims.le(3, x.shape[1]), "the rows exist")
        b.facts.require(dims.le(2, x.shape[0]), "the rows exist")
        return PICKS[rows](b, layer(b, x))

    native = Native(build, ("batch", "seq", 32))
    assert last_rows(native) == rows
    for batch, seq in [(2, 3), (3, 17)]:
        native.check(batch=batch, seq=seq)


def test_a_value_that_is_also_an_output_stays_whole():
    def build(b, x):
        y = layer(b, x)
        return y, b.slice(y, 1, 0, 1)

    native = Native(build, ("batch", 5, 32))
    assert last_rows(native) == "5*batch"
    native.check(batch=2)


@pytest.mark.parametrize("gathers", [False, True])
def test_a_row_that_is_only_known_after_the_matmul_is_picked_there(gathers):
    def build(b, x, position):
        y = b.matmul(x, weights(b, 8, 48))
        row = dims.minimum(dims.maximum(b.item(position), 0), 4)
        return b.gather(y, b.sizes(row)) if gathers else b.slice(y, 0, row, 1)

    native = Native(build, (5, 8), (np.int64,))
    assert last_rows(native) == "5"
    native.check([native.inputs()[0], np.array(2)])
