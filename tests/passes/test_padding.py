import functools

import numpy as np
import pytest
from native import Native, weights

from anyshape import dims
from anyshape.loops import AttentionKernel, MatmulKernel

LOWEST = np.finfo(np.float32).min
WIDTH = 32


def layer(b, x, bias):
    def heads():
        y = b.matmul(x, weights(b, WIDTH, WIDTH))
        return b.transpose(b.reshape(y, (*x.shape[:2], 2, WIDTH // 2)), (0, 2, 1, 3))

    scores = b.add(b.matmul(heads(), b.moveaxis(heads(), 2, 3)), bias)
    mixed = b.transpose(b.matmul(b.softmax(scores, [3]), heads()), (0, 2, 1, 3))
    x = b.add(x, b.matmul(b.reshape(mixed, x.shape), weights(b, WIDTH, WIDTH)))
    return b.sub(x, b.mean(x, [2]))


def first_token(b, x, mask):
    return b.slice(x, 1, 0, 1)


def mean_pool(b, x, mask):
    return b.reduce("sum", b.mul(x, b.cast(b.unsqueeze(mask, [2]), x.dtype)), [1])


def last_token(b, x, mask):
    ends = b.reduce("sum", b.cast(mask, np.dtype(np.int64)), [1])
    return b.gather(x, b.sub(ends, 1), 1, batch_dims=1)


@functools.cache
def encoder(head, lowest=LOWEST, is_causal=False, rows=("batch", "seq")):
    def build(b, x, mask):
        b.facts.require(dims.le(1, x.shape[1]), "a test")
        keep = b.unsqueeze(mask, [1, 2])
        if is_causal:
            keys, queries = (b.iota(x.shape[1], axis, 4) for axis in (3, 2))
            keep = b.apply("and", keep, b.apply("le", keys, queries))
        bias = b.where(keep, b.scalar(0, x.dtype), float(lowest))
        return head(b, layer(b, layer(b, x, bias), bias), mask)

    return Native(build, (*rows, WIDTH), (bool, *rows))


def ragged_kernels(graph):
    return [k for k, _ in graph.program.kernels if isinstance(k, AttentionKernel) and k.live]


def feeds(batch, seq):
    rng = np.random.default_rng(seq)
    x = rng.standard_normal((batch, seq, WIDTH), np.float32)
    right = np.arange(seq) < rng.integers(1, seq + 1, (batch, 1))
    one_empty = right & (np.arange(batch) != 0)[:, None]
    holes = rng.random((batch, seq)) < 0.5
    return [[x, mask] for mask in (right, right[:, ::-1].copy(), holes, one_empty, right | True)]


@pytest.mark.parametrize(
    "options",
    [
        (first_token,),
        (mean_pool,),
        (last_token, -np.inf, True),
        (mean_pool, LOWEST, True),
        (first_token, -10000),
    ],
    ids=["first", "mean", "last causal", "mean causal", "a mask that hides nothing exactly"],
)
def test_every_kind_of_padding_gives_the_unpacked_result(options):
    graph = encoder(*options)
    assert ragged_kernels(graph)
    for batch, seq in [(3, 7), (1, 1), (0, 4), (2, 150)]:
        for arrays in feeds(batch, seq):
            graph.check(arrays, 1e-3 if -10000 in options else 1e-4)


def test_one_query_over_blocks_of_keys_that_are_partly_padding():
    for arrays in feeds(2, 1100)[:2]:
        encoder(first_token).check(arrays, 1e-4)


@pytest.mark.parametrize("rows", [(1, 128), (32, 32)])
def test_fixed_sizes(rows):
    graph = encoder(mean_pool, rows=rows)
    assert ragged_kernels(graph)
    for arrays in feeds(*rows):
        graph.check(arrays, 1e-4)


def test_a_mask_that_is_indexed_may_have_a_batch_size_of_its_own():
    def build(b, x, mask):
        b.facts.require(dims.le(1, x.shape[1]), "a test")
        keep = b.unsqueeze(b.gather(mask, b.iota(x.shape[0])), [1, 2])
        bias = b.where(keep, b.scalar(0, x.dtype), float(LOWEST))
        return first_token(b, layer(b, layer(b, x, bias), bias), mask)

    graph = Native(build, ("batch", "seq", WIDTH), (bool, "masks", "seq"))
    assert ragged_kernels(graph)
    for x, mask in feeds(3, 7):
        graph.check([x, mask], 1e-4)
        graph.check([x[:2], mask], 1e-4)


def test_a_mask_whose_batch_is_broadcast_at_run_time():
    def build(b, x, mask):
        b.facts.require(dims.le(1, x.shape[1]), "a test")
        bias = b.where(b.unsqueeze(mask, [1, 2]), b.scalar(0, x.dtype), float(LOWEST))
        bias = b.broadcast_to(bias, (x.shape[0], 1, 1, x.shape[1]))
        return first_token(b, layer(b, layer(b, x, bias), bias), mask)

    graph = Native(build, ("batch", "seq", WIDTH), (bool, "masks", "seq"))
    assert ragged_kernels(graph)
    for x, mask in feeds(3, 7):
        graph.check([x, mask], 1e-4)
        graph.check([x, mask[1:2]], 1e-4)


def test_one_matmul_for_q_k_and_v_and_the_heads_in_the_batch():
    def build(b, x, mask):
        batch, seq, _ = x.shape
        y = b.reshape(b.matmul(x, weights(b, WIDTH, 3 * WIDTH)), (batch, seq, 3, 2, 16))
        y = b.transpose(y, (2, 0, 3, 1, 4))
        q, k, v = (b.reshape(b.gather(y, b.constant(n)), (2 * batch, seq, 16)) for n in range(3))
        scores = b.reshape(b.matmul(q, b.moveaxis(k, 1, 2)), (batch, 2, seq, seq))
        bias = b.where(b.unsqueeze(mask, [1, 2]), b.scalar(0, x.dtype), float(LOWEST))
        shares = b.reshape(b.softmax(b.add(scores, bias), [3]), (2 * batch, seq, seq))
        mixed = b.reshape(b.matmul(shares, v), (batch, 2, seq, 16))
        return mean_pool(b, b.reshape(b.transpose(mixed, (0, 2, 1, 3)), x.shape), mask)

    graph = Native(build, ("batch", "seq", WIDTH), (bool, "batch", "seq"))
    (product,) = (k for k, _ in graph.program.kernels if isinstance(k, MatmulKernel))
    assert ragged_kernels(graph) and any(s.born for s in dims.symbols_of(product.row.extent))
    for arrays in feeds(3, 7):
        graph.check(arrays, 1e-4)


def test_time_major_rows():
    def build(b, x, mask):
        seq, batch, _ = x.shape
        heads = (
            b.reshape(b.matmul(x, weights(b, WIDTH, WIDTH)), (seq, batch, 2, 16)) for _ in "qkv"
        )
        q, k, v = (b.transpose(y, (1, 2, 0, 3)) for y in heads)
        bias = b.where(b.unsqueeze(mask, [1, 2]), b.scalar(0, x.dtype), float(LOWEST))
        mixed = b.matmul(b.softmax(b.add(b.matmul(q, b.moveaxis(k, 2, 3)), bias), [3]), v)
        y = b.matmul(b.reshape(b.transpose(mixed, (2, 0, 1, 3)), x.shape), weights(b, WIDTH, WIDTH))
        return mean_pool(b, b.transpose(y, (1, 0, 2)), mask)

    graph = Native(build, ("seq", "batch", WIDTH), (bool, "batch", "seq"))
    assert ragged_kernels(graph)
    for x, mask in feeds(3, 7):
        graph.check([x.swapaxes(0, 1).copy(), mask], 1e-4)


def test_memory_follows_the_live_rows():
    graph, used = encoder(mean_pool), []
    x = np.ones((8, 200, WIDTH), np.float32)
    for length in (200, 10):
        graph.run([x, np.tile(np.arange(200) < length, (8, 1))])
        used.append(graph.executable.arena_bytes)
    assert used[1] < used[0] / 2


def test_a_nan_behind_the_mask_reaches_its_own_sequence_alone():
    graph, (x, mask) = encoder(first_token), feeds(3, 9)[0]
    x[1, -1, 5], mask[1, -1] = np.nan, False
    assert np.isnan(graph.run([x, mask])[0]).all(axis=(1, 2)).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "head",
    [
        lambda b, x, mask: x,
        lambda b, x, mask: b.div(first_token(b, x, mask), b.reduce("max", x, [0, 1, 2])),
    ],
    ids=["returned", "scaled by the whole tensor"],
)
def test_nothing_is_packed_if_every_row_is_read(head):
    assert not ragged_kernels(encoder(head))
