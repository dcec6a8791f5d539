"""What is stored and what is inlined."""

import numpy as np
import pytest
from native import Native, program_of, weights

from anyshape.loops import AttentionKernel
from anyshape.loops.schedule import evaluations, schedule
from anyshape.loops.terms import Apply, walk


def functions(program):
    stores = [store for kernel, _ in program.kernels for store in kernel.stores]
    return [term.function for term in walk(stores) if isinstance(term, Apply)]


def test_a_softmax_is_one_kernel_that_takes_each_exponential_once():
    ((kernel, _),) = program_of(lambda b, x: b.softmax(x, [-1]), (5, 100)).kernels
    counts = evaluations(schedule(kernel.nests[0]))
    assert [n for term, n in counts if isinstance(term, Apply) and term.function == "exp"] == [500]


def test_a_softmax_over_heads_joins_the_norm_before_it():
    def build(b, x):
        heads = b.reshape(b.sub(x, b.mean(x, [1])), (x.shape[0], 4, 16))
        return b.reshape(b.softmax(heads, [2]), x.shape)

    native = Native(build, ("m", 64))
    assert native.program.launches == 1
    native.check(m=7)


@pytest.mark.parametrize(("function", "launches"), [("neg", 1), ("exp", 2)])
def test_work_under_a_broadcast_is_stored_only_if_it_is_costly(function, launches):
    program = program_of(lambda b, x, y: b.add(x, b.apply(function, y)), ("m", 64), (64,))
    assert program.launches == launches


def test_siblings_share_a_pass():
    def build(b, x):
        shared = b.apply("exp", x)
        return b.add(shared, 1), b.mul(shared, x)

    program = program_of(build, ("m", "n"))
    assert program.launches == 1 and functions(program).count("exp") == 1


def test_long_chains_and_stencils_are_cut():
    def build(b, x):
        for _ in range(300):
            x = b.mul(b.add(x, b.flip(b.transpose(x, (1, 0)), 0)), 0.5)
        return x

    native = Native(build, ("m", "m"))
    assert 1 < native.program.launches < 300
    native.check(m=5)


def test_scatters_update_a_temporary_in_place_but_never_an_input():
    def build(b, x, rows, updates):
        columns = b.iota(8, 1, 2)
        for _ in range(3):
            x = b.scatter(x, [rows, columns], updates, "add")
        return x

    native = Native(build, (256, 8), (np.int64, "m", 1), ("m", 8))
    assert sorted(len(kernel.nests) for kernel, _ in native.program.kernels) == [1, 2]
    native.check(m=3000, tolerance=1e-4)


@pytest.mark.parametrize(("then", "divides"), [("erf", False), ("ceil", True), ("neg", True)])
def test_a_division_becomes_a_multiplication_only_where_no_one_can_tell(then, divides):
    program = program_of(lambda b, x: b.apply(then, b.add(b.div(x, 7), 1)), ("n",))
    assert ("div" in functions(program)) == divides


@pytest.mark.parametrize("near_miss", [None, "weights are an output", "softmax over queries"])
def test_attention_is_any_row_wise_work_between_two_matmuls(near_miss):
    def build(b, x):
        q = b.matmul(x, weights(b, 8, 8))
        capped = b.apply("tanh", b.matmul(q, b.transpose(x, (0, 2, 1))))
        shares = b.softmax(capped, [1 if near_miss == "softmax over queries" else 2])
        return [b.matmul(shares, x), *([shares] if near_miss == "weights are an output" else [])]

    native = Native(build, ("h", "m", 8))
    fused = any(isinstance(kernel, AttentionKernel) for kernel, _ in native.program.kernels)
    assert fused == (near_miss is None)
    native.check(h=2, m=37)
