import itertools
import random
from unittest import mock

import numpy as np
import pytest
from native import Native, program_of, weights

import anyshape
from anyshape import dims, kit
from anyshape.host.memory_plan import Request, plan_places
from anyshape.host.program import Compute, Launch
from anyshape.ops import moe_gating_top_k
from anyshape.primitives.control import Fallback
from anyshape.runtime import executable


def layers(count):
    def build(b, x):
        for _ in range(count):
            hidden = b.apply("max", b.add(b.matmul(x, weights(b, 32, 320)), weights(b, 320)), 0)
            x = b.softmax(b.add(b.matmul(hidden, weights(b, 320, 32)), x), [-1])
        return x

    return program_of(build, ("batch", "seq", 32))


def steps_of(kind, steps):
    return [step for step in steps if isinstance(step, kind)]


def test_more_layers_add_launches_but_no_code_and_no_size_arithmetic():
    few, many = layers(3), layers(12)
    assert many.launches == 4 * few.launches == 36
    assert len(many.kernels) == len(few.kernels)
    computed = [(step.function, step.arguments) for step in steps_of(Compute, many.main)]
    assert len(computed) == len(set(computed)) == len(steps_of(Compute, few.main))


def test_weights_are_packed_in_init_and_then_dropped():
    program = layers(2)
    assert len(steps_of(Launch, program.init)) == 4
    assert {array.ndim for array in program.layout.init_constants.values()} == {2}
    assert max(array.size for array in program.layout.constants.values()) == 320


@pytest.mark.parametrize("seed", range(20))
def test_live_buffers_never_overlap_at_any_size(seed):
    rng, (m, n) = random.Random(seed), map(dims.symbol, "mn")
    requests = []
    for cell in range(40):
        first = rng.randrange(50)
        size = rng.choice([m, n, m * n, 7, 2 * m + n])
        requests.append(Request(cell, size, first, first + rng.randrange(8)))
    places = plan_places(requests)
    for sizes in itertools.product((0, 1, 9, 1000), repeat=2):
        values = dict(zip(map(dims.as_atom, (m, n)), sizes, strict=True))
        ends, spans = [], {}
        for place in places:
            start = max((ends[other] for other in place.above), default=0)
            ends.append(start + dims.evaluate(place.size, values))
            spans.update(dict.fromkeys(place.cells, (start, ends[-1])))
        for a, b in itertools.combinations(requests, 2):
            if a.first <= b.last and b.first <= a.last:
                assert spans[a.cell][1] <= spans[b.cell][0] or spans[b.cell][1] <= spans[a.cell][0]


def test_a_chain_reuses_its_memory():
    places = plan_places([Request(n, dims.symbol("m"), n, n + 1) for n in range(100)])
    assert len(places) == 2


@pytest.mark.parametrize(("size", "message"), [(2**40, "2.48 elements"), (2**23, "be allocated")])
def test_an_impossible_size_is_refused_and_the_next_call_works(size, message):
    def build(b, count):
        side = b.item(count)
        return b.full((side, side), 1, np.dtype(np.float32))

    run = Native(build, (np.int64,)).executable.run
    with pytest.raises(anyshape.InputError, match=message):
        run([np.array(size)])
    assert run([np.array(2)])[0].tolist() == [[1, 1], [1, 1]]


def test_an_interrupt_in_a_callback_stops_the_run():
    native = Native(lambda b, x: b.add(x, 1), ("n",))
    interrupted = mock.patch.object(executable._Context, "answer", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        native.run(native.inputs(n=100_000))
    native.check(n=100_000)


def test_kit_kernels_and_fallbacks_take_live_parameters():
    def build(b, x):
        logits = b.live(np.arange(12, dtype=np.float32).reshape(3, 4) % 5)
        shares, chosen = kit.apply(b, moe_gating_top_k, logits, k=2)
        negate = Fallback((logits.type,), (), "negate", lambda array: [-array])
        return b.add(shares, x), chosen, *b.emit_control(negate, logits)

    native = Native(build, (3, 2))
    for _ in range(2):
        native.check()
        native.parameters[0] *= -1
