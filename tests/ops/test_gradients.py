"""The operators' gradients, of the first and the second order, against finite differences."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch_modules import Function

import anyshape
from anyshape import kit, ops
from anyshape.errors import UnsupportedError
from anyshape.kit.registration import Registered, registered

OPS = torch.ops.anyshape
GENERATOR = torch.Generator().manual_seed(0)


def real(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=GENERATOR).requires_grad_()


def ids(low, high, *shape):
    return torch.randint(low, high, shape, generator=GENERATOR)


def product(group_list, kind, weight):
    return real(9, 4), weight, torch.tensor(group_list), real(3, 2), kind, 5


def routing(**options):
    inputs = real(5, 3, dtype=torch.float32), ids(-1, 5, 5, 2), real(5, dtype=torch.float32)
    return ops.moe_init_routing.arguments(*inputs, expert_num=4, quant_mode=-1, **options)


def transposed(x):
    return x.detach().mT.contiguous().mT.requires_grad_()


CALLS = {
    "gather rows": (real(4, 3), ids(-4, 4, 2, 3), 0, 0),
    "gather batched": (real(2, 3, 4, 2), ids(-4, 4, 2, 5).int(), -2, -1),
    "grouped_matmul ends": product([2, 2, 7], 0, real(3, 4, 2)),
    "grouped_matmul sizes": product([4, 0, 2**63 - 1], 1, transposed(real(3, 4, 2))),
    "grouped_matmul pairs": product([[7, 2], [5, 3], [7, 1], [0, 0], [6, 9]], 2, real(3, 4, 2)),
    "grouped_matmul_grad": (real(9, 4), real(9, 2), torch.tensor([2, 2, 7])),
    "moe_gating_top_k softmax": (real(4, 6), None, 2, 1, 1, 0, 0, 0, 2.5),
    "moe_gating_top_k renorm": (real(4, 6), None, 3, 1, 1, 0, 1, 0, 1.0, 0.25),
    "moe_gating_top_k sigmoid": (real(4, 8), real(8), 3, 2, 4, 1, 0, 1),
    "moe_init_routing range": routing(active_expert_range=[1, 4], active_num=4),
    "moe_init_routing by rows": routing(row_idx_type=1),
    "moe_init_routing padded": routing(drop_pad_mode=1, expert_capacity=2),
    "moe_unpermute": (real(2, 2, 3), ids(-1, 6, 10), real(5, 2)),
    "moe_unpermute_grad": (real(4, 3), ids(-1, 6, 10), real(5, 2), real(5, 3)),
    "scatter_mean": (real(7, 3), ids(0, 4, 7), None, 0, 6),
    "scatter_mean_grad": (
        real(2, 9, 3),
        ids(0, 4, 2, 6),
        (3 + real(2, 9).detach().abs()).requires_grad_(),
        -1,
    ),
}


def operator_of(case):
    return getattr(OPS, case.split()[0]).default


@pytest.mark.parametrize("case", CALLS)
def test_gradcheck(case):
    operator, arguments = operator_of(case), tuple(CALLS[case])
    if "routing" in case:  # it has no float64, but is linear, so a long step is as good
        with pytest.warns(UserWarning, match="not a double precision"):
            for check in gradcheck, gradgradcheck:
                assert check(lambda *given: operator(*given)[::3], arguments, eps=0.5, atol=1e-5)
    else:
        assert gradcheck(operator, arguments)
        assert gradgradcheck(operator, arguments, fast_mode=True)


@pytest.mark.parametrize("case", {case.split()[0]: case for case in CALLS}.values())
def test_opcheck(case):
    assert set(torch.library.opcheck(operator_of(case), tuple(CALLS[case])).values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("error:anyshape leaves")
def test_the_gradients_compile_without_a_fallback():
    def call_all(calls):
        results = [operator_of(case)(*arguments) for case, arguments in calls.items()]
        return [y for ys in results for y in (ys if type(ys) is tuple else [ys]) if y.requires_grad]

    def gradients(module):
        loss = sum(y.sin().sum() for y in module(calls))
        return torch.autograd.grad(loss, leaves, allow_unused=True)

    calls = {
        case: CALLS[case]
        for case in CALLS
        if case.endswith(("batched", "pairs", "sigmoid", "by rows"))
    }
    leaves = [x for call in calls.values() for x in call if getattr(x, "requires_grad", False)]
    module = anyshape.accelerate(Function(call_all))
    assert_close(gradients(module), gradients(call_all))
    assert [graph().models[0].stats.fallbacks for graph in module.forward.compiler.graphs] == [
        [],
        [],
    ]


@pytest.mark.parametrize("name", ["gather", "grouped_matmul_grad", "moe_unpermute_grad"])
def test_edge_sizes_stay_in_bounds(name):
    assert kit.check(registered[name])


def test_rows_that_nothing_names_may_hold_nan():
    x, weight, shares = real(4, 3), real(2, 3, 3), real(2, 2)
    with torch.no_grad():
        x[2:] = weight[1] = shares[1, 1] = torch.nan
    y = ops.grouped_matmul(x, weight, torch.tensor([2, 2]))
    y = y + torch.tensor([0, 0, 0, torch.nan])[:, None]
    result = ops.moe_unpermute(y, torch.tensor([0, 1, 1, -1]), shares)
    assert all(g.isfinite().all() for g in torch.autograd.grad(result.sum(), (x, weight, shares)))


def test_quantised_rows_have_no_gradient():
    x = real(5, 3, dtype=torch.float32)
    rows, _, _, scales = ops.moe_init_routing(x, ids(0, 4, 5, 2), expert_num=4, quant_mode=1)
    with pytest.raises(UnsupportedError, match="no gradient where it quantises"):
        (rows * scales[:, None]).sum().backward()


def test_scatter_mean_saves_only_its_index():
    saved, index = [], ids(0, 4, 7)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ops.scatter_mean(real(7, 3), index)
    assert_close(saved, [index])


def test_a_transposed_weight_is_not_copied(monkeypatch):
    x, weight = np.ones((3, 400), np.float32), np.arange(64e4).reshape(4, 400, 400) % 7
    weight, calls, run = weight.astype(np.float32), [], kit.direct.Executable.run
    monkeypatch.setattr(kit.direct.Executable, "run", lambda *c: calls.append(c) or run(*c))
    result = ops.grouped_matmul(x, weight.swapaxes(1, 2), np.array([1, 3, 3, 3]))
    np.testing.assert_array_equal(result, weight.sum(2)[[0, 1, 1]])
    ((executable, given),) = calls
    assert np.shares_memory(given[1], weight) and executable.arena_bytes < weight.nbytes / 2


def test_an_operator_without_a_gradient_refuses_a_backward_pass():
    class Twice(kit.Operator):
        name, inputs = "twice_without_a_gradient", (kit.Input("x"),)

        def body(self, call):
            return [call.builder.add(call.x, call.x)]

    x = real(3)
    with pytest.raises(UnsupportedError, match="twice_without_a_gradient has no gradient"):
        (Registered(Twice())(x) + x).sum().backward()
