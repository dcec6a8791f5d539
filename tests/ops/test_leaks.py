"""No result shows what an earlier call has left in memory."""

import numpy as np
import pytest

from anyshape import kit, ops
from anyshape.kit.registration import Registered, registered
from anyshape.runtime import memory

STALE = 0x55


@pytest.fixture(autouse=True)
def stale_memory(monkeypatch):
    """Every block is new, and full of one byte."""

    def allocate(size, original=memory.allocate):
        block = original(size)
        block.array.fill(STALE)
        return block

    monkeypatch.setattr(memory, "allocate", allocate)
    monkeypatch.setattr(memory.Recycler, "take", lambda _, size: None)
    kit.direct._compiled.cache_clear()


def shows_stale_memory(results):
    results = results if isinstance(results, tuple) else [results]
    return any(bytes([STALE] * 4) in y.tobytes() for y in results)


@pytest.mark.parametrize("name", sorted({*ops.__all__, "moe_unpermute_grad"} - {"gather"}))
def test_built_in_operators_write_all_of_their_results(name):
    operator, random = registered[name], np.random.default_rng(0)
    for size in (1, 33, 5000):
        for example in operator.definition.examples(random, size):
            assert not shows_stale_memory(operator(**example))


@pytest.mark.parametrize(("quant_mode", "row_idx_type"), [(-1, 0), (0, 1), (1, 1)])
def test_routing_fills_what_no_assignment_has(quant_mode, row_idx_type):
    one = np.ones(1, np.float32) if quant_mode == 0 else None
    for tokens, hidden in ((3, 5), (3000, 40)):
        ids = np.full((tokens, 2), 3, np.int32)
        ids[0, 0] = 1
        rows, row_idx, counts, scales = ops.moe_init_routing(
            np.ones((tokens, hidden), np.float32),
            ids,
            one,
            one,
            expert_num=4,
            active_expert_range=[0, 2],
            expert_tokens_num_flag=True,
            expert_tokens_num_type=2,
            quant_mode=quant_mode,
            row_idx_type=row_idx_type,
        )
        assert rows[0].all() and not rows[1:].any() and not scales[1:].any()
        assert row_idx[0] == 0 and (row_idx[1:] == -1).all()
        assert counts.tolist() == [[1, 1], [0, 0], [0, 0], [0, 0]]


def careless(promises):
    class Careless(kit.Operator):
        name, inputs, outputs = "careless", (kit.Input("x"),), ("left", "shared", "own")
        writes_everything = promises

        def infer(self, call):
            return [call.x.type] * 3

        def kernel(self, k, call, plan):
            (_, shared, own), count = k.results, call.x.count
            workspace = k.workspace(np.float32, count)
            with k.tasks(1):
                local = k.local(np.float32, count)
                with k.vector(count) as i:
                    shared[i], own[i] = workspace[i], local[i]

    return Registered(Careless())


def test_the_memory_of_a_kernel_starts_as_zeros():
    for count in (0, 1, 7, 20_001):
        assert not np.any(careless(promises=False)(np.ones(count, np.float32)))
    assert all(map(shows_stale_memory, careless(promises=True)(np.ones(99, np.float32))))
