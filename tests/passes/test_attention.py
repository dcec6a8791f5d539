"""Grouped heads, streamed keys, skipped keys and masks that are never stored."""

import numpy as np
import pytest
import torch
from native import RUNNABLE, Native, host_program, program_of

import anyshape
from anyshape.api.variants import Variant
from anyshape.backends.cpu.codegen import emit_program
from anyshape.loops import AttentionKernel
from anyshape.primitives import interpret
from anyshape.target import resolve_target

LOWEST = float(np.finfo(np.float32).min)


def attentions(program):
    return [kernel for kernel, _ in program.kernels if isinstance(kernel, AttentionKernel)]


def repeated(b, x, times):
    batch, heads, keys, depth = x.shape
    spread = b.broadcast_to(b.unsqueeze(x, [2]), (batch, heads, times, keys, depth))
    return b.reshape(spread, (batch, heads * times, keys, depth))


def decoder(fill=LOWEST, selects=False, layers=1):
    def build(b, q, k, v, kept):
        rows, keys = q.shape[2], k.shape[2]
        causal = b.apply("le", b.iota(keys, 3, 4), b.add(b.iota(rows, 2, 4), keys - rows))
        visible = b.apply("and", causal, b.unsqueeze(kept, [1, 2]))
        mask = b.where(visible, b.scalar(0, q.dtype), fill)
        k, v = (repeated(b, x, q.shape[1] // x.shape[1]) for x in (k, v))
        for _ in range(layers):
            scores = b.mul(b.matmul(q, b.moveaxis(k, 2, 3)), 0.25)
            weights = b.softmax(
                b.where(visible, scores, fill) if selects else b.add(scores, mask), [3]
            )
            q = b.matmul(b.where(b.apply("ne", weights, weights), 0, weights), v)
        return q

    return build


def specs(heads=6, shared=2):
    cache = ("batch", shared, "keys", 20)
    return ("batch", heads, "rows", 20), cache, cache, (bool, "batch", "keys")


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("build", [decoder(), decoder(-np.inf, selects=True), decoder(-3.0)])
def test_masked_grouped_attention_is_right_either_side_of_each_block(build, target):
    native = Native(build, *specs(), target=target)
    assert attentions(native.program)[0].visible
    for rows, keys in [(0, 3), (2, 0), (1, 1), (1, 97), (4, 64), (5, 65), (70, 70), (45, 200)]:
        *tensors, kept = native.inputs(batch=3, rows=rows, keys=keys)
        kept[0], kept[1, keys // 3 :], kept[2] = True, False, False
        native.check([*tensors, kept])


def test_few_queries_split_their_keys_in_the_same_way_on_any_threads():
    one, three = (Native(decoder(), *specs(3, 1), threads=threads) for threads in (1, 3))
    for batch, rows, keys in [
        (1, 1, 1023),
        (1, 1, 1024),
        (2, 2, 1537),
        (1, 4, 4000),
        (33, 1, 1100),
    ]:
        arrays = one.inputs(batch=batch, rows=rows, keys=keys)
        three.check(arrays)
        np.testing.assert_array_equal(one.run(arrays)[0], three.run(arrays)[0])


@pytest.mark.parametrize(("heads", "shared"), [(6, 6), (6, 3), (6, 2), (6, 1)])
def test_heads_that_share_keys_are_one_task(heads, shared):
    native = Native(decoder(), *specs(heads, shared))
    (kernel,) = attentions(native.program)
    assert str(kernel.row.extent).removesuffix("rows").rstrip("*") in (str(heads // shared), "")
    assert [axis.extent for axis in kernel.batch[1:]] == ([shared] if shared > 1 else [])
    native.check(batch=2, rows=7, keys=40)


@pytest.mark.parametrize("operand", [0, 1, 2])
@pytest.mark.parametrize("number", [np.nan, np.inf, 3e37])
def test_a_wild_number_behind_the_mask_has_its_usual_effect(operand, number):
    native = Native(decoder(-1e31), *specs())
    arrays = native.inputs(batch=1, rows=200, keys=200)
    arrays[3][:] = True
    arrays[operand][0, 0, 199 if operand else 50, 0] = number
    (got,), (want,) = native.run(arrays), interpret(native.module, arrays)
    np.testing.assert_allclose(got, want, 1e-4, 1e-4)


def test_skipping_keys_changes_no_bit():
    """Each thread's first tile skips nothing, so other threads skip other keys."""
    one, many = (Native(decoder(), *specs(), threads=threads) for threads in (1, 5))
    arrays = one.inputs(batch=1, rows=300, keys=333)
    np.testing.assert_array_equal(one.run(arrays)[0], many.run(arrays)[0])


def test_memory_is_linear_in_the_length():
    native, arenas = Native(decoder(layers=3), *specs()), []
    for length in (100, 400):
        native.run(native.inputs(batch=1, rows=length, keys=length))
        arenas.append(native.executable.arena_bytes)
    assert 0 < arenas[1] <= 4 * arenas[0]


def test_other_row_work_skips_no_keys():
    def build(b, q, k, v, kept):
        mask = b.where(b.unsqueeze(kept, [1, 2]), b.scalar(0, q.dtype), LOWEST)
        powers = b.apply("exp", b.add(b.matmul(q, b.moveaxis(k, 2, 3)), mask))
        return b.matmul(b.sub(powers, b.mean(powers, [3])), v)

    (kernel,) = attentions(program_of(build, *specs(2, 2)))
    assert kernel.visible is None


def test_the_attention_of_pytorch_skips_keys_too():
    class Causal(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = torch.randn(2, 3, 150, 16)
    model = anyshape.compile(Causal(), (x,), shapes={"x": ["b", 3, "s", 16]})
    (compiled,) = model._compiler.graphs[0]().models
    (kernel,) = attentions(host_program(compiled._provider.module(Variant())))
    assert kernel.visible
    torch.testing.assert_close(model(x), Causal()(x))


def test_rows_are_summed_before_they_are_overwritten_however_many_sums_the_keys_have():
    def build(b, q, k, v, counts):
        powers = b.apply("exp", b.matmul(q, b.transpose(k, (1, 0))))
        weights = b.div(powers, b.reduce("sum", powers, [1]))
        for kind in ("sum", "max"):
            weights = b.mul(weights, b.reduce(kind, counts, [0]))
        return b.matmul(weights, v)

    native = Native(build, ("rows", 8), ("keys", 8), ("keys", 8), (3, "keys"))
    assert attentions(native.program)
    native.check(rows=5, keys=200)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_few_rows_read_a_past_and_its_sequel_in_place(dtype, target):
    def build(b, q, *pieces):
        k, v = (b.cast(b.concat(pieces[n : n + 2], 1), q.dtype) for n in (0, 2))
        return b.matmul(b.softmax(b.mul(b.matmul(q, b.moveaxis(k, 1, 2)), 0.2), [2]), v)

    pieces = ((dtype, 2, length, width) for width in (48, 80) for length in ("past", "new"))
    graph = Native(build, (2, "rows", 48), *pieces, target=target)
    code = emit_program(graph.program, resolve_target(target))
    assert f"@score_{np.dtype(dtype)}_48" in code and f"@mix_{np.dtype(dtype)}_80" in code
    for rows, past, new in [
        (1, 31, 1),
        (3, 0, 40),
        (6, 47, 0),
        (2, 1020, 9),
        (1, 1600, 1),
        (2, 5, 3),
    ]:
        graph.check(rows=rows, past=past, new=new)
