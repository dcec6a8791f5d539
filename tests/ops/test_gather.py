"""Gather with every axis and batch_dims, on numbers and on symbolic sizes, against a plain loop."""

import itertools

import numpy as np
import pytest
from frontends.text_models import parse

import anyshape
from anyshape import InputError, ModelError
from anyshape.dims import Facts, symbol
from anyshape.graph import TensorType
from anyshape.graph.dtypes import INT64
from anyshape.primitives import GraphBuilder

# (rank of params, rank of indices, axis, batch_dims)
LAYOUTS = [
    (rank, index_rank, axis, shared)
    for rank, index_rank in itertools.product((1, 2, 3), (0, 1, 2, 3))
    for axis in range(rank)
    for shared in range(min(axis, index_rank) + 1)
]


def by_loop(params, indices, axis, shared):
    own = indices.shape[shared:]
    result = np.empty((*params.shape[:axis], *own, *params.shape[axis + 1 :]), params.dtype)
    for place in np.ndindex(result.shape):
        outer, middle, inner = place[:axis], place[axis:][: len(own)], place[axis + len(own) :]
        result[place] = params[(*outer, indices[(*outer[:shared], *middle)], *inner)]
    return result


def draw(rng, rank, index_rank, axis, shared, sizes):
    shape = rng.choice(sizes, rank)
    shape[axis] = max(shape[axis], 1)
    index_shape = (*shape[:shared], *rng.choice(sizes, index_rank - shared))
    return tuple(shape.tolist()), np.asarray(rng.integers(-shape[axis], shape[axis], index_shape))


def spellings(rank, index_rank, axis, shared):
    """Each number counted from the start and, where that is possible, from the end."""
    return [(axis, shared), (axis - rank, shared - index_rank or shared)]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_on_numbers(layout):
    rng = np.random.default_rng(layout)
    arguments = spellings(*layout)[sum(layout) % 2]
    for _ in range(6):
        shape, indices = draw(rng, *layout, sizes=[0, 1, 2, 2, 3, 3, 17])
        params = rng.standard_normal(shape, np.float32)
        expected = by_loop(params, indices, *layout[2:])
        got = anyshape.ops.gather(params, indices, *arguments)
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_on_symbolic_contents(layout):
    rng = np.random.default_rng(layout)
    for arguments in spellings(*layout) * 3:
        shape, indices = draw(rng, *layout, sizes=[1, 2, 3])
        sizes = np.array([symbol(f"s{i}") + i for i in range(np.prod(shape))]).reshape(shape)
        b = GraphBuilder(Facts())
        got = b.gather(b.sizes(sizes), b.constant(indices), *arguments)
        assert got.contents.tolist() == by_loop(sizes, indices, *layout[2:]).tolist()


def test_contents_are_not_known_without_constant_indices_and_sizes():
    b, n = GraphBuilder(Facts()), symbol("n")
    sizes = b.sizes([n, 2 * n])
    assert b.gather(sizes, b.input(TensorType(INT64, (1,)))).contents is None
    assert b.gather(sizes, b.sizes([n])).contents is None
    assert b.gather(b.iota(n), b.constant([0])).contents is None
    with pytest.raises(ModelError, match="index -3 is out of range"):
        b.gather(sizes, b.constant([-3]))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "int64", "complex64", ">f4"])
def test_any_narrow_enough_dtype_and_layout(dtype):
    params = np.arange(12).astype(dtype).reshape(3, 4).T
    got = anyshape.ops.gather(params, np.int32([2, 0]))
    np.testing.assert_array_equal(got, params[[2, 0]], strict=True)


@pytest.mark.parametrize(
    "node", ["Gather(x, i)", "GatherElements(x, i)", "ScatterElements(x, i, x)"]
)
def test_an_unsigned_index_never_counts_from_the_end(node):
    signature = "(float[2] x, uint64[2] i) => (float[2] y)"
    model = anyshape.compile(parse(f"g {signature} {{ y = {node} }}"))
    x = np.float32([5, 7])
    assert model(x, np.uint64([1, 0]))["y"].tolist() == [7, 5]
    with pytest.raises(InputError, match=r"2\*\*63 or more is out of range .* size 2"):
        model(x, np.uint64([0, 2**64 - 1]))


def test_nor_does_a_constant_one():
    b = GraphBuilder(Facts())
    with pytest.raises(ModelError, match=f"index {2**64 - 1} is out of range"):
        b.gather(b.constant([5, 7]), b.constant(np.uint64([2**64 - 1])))


def test_scalar_params_are_a_vector_of_one():
    assert anyshape.ops.gather(7, [0, -1]).tolist() == [7, 7]


@pytest.mark.parametrize(
    ("indices", "options", "message"),
    [
        ([2], {}, "index 2 is out of range for an axis of size 2"),
        ([-3], {}, "index -3 is out of range"),
        ([0.5], {}, "'indices' must be int64"),
        ([True], {}, "must hold integers"),
        ([0], {"axis": 2}, "no axis 2"),
        ([0], {"axis": 0.5}, "must be integers"),
        ([[0], [0]], {"batch_dims": 1}, "at most the axis 0"),
        ([0], {"axis": 1, "batch_dims": -2}, "within the indices' rank"),
        ([[0]], {"axis": 1, "batch_dims": 1}, "batch axes must have equal sizes"),
    ],
)
def test_bad_arguments_are_explained(indices, options, message):
    with pytest.raises(InputError, match=message):
        anyshape.ops.gather(np.ones((2, 3), np.float32), indices, **options)
