"""Compiled forward and backward passes, against eager mode."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows
from torch.utils.checkpoint import checkpoint
from torch_modules import Function, assert_same

import anyshape
from anyshape.runtime import shared_arenas

pytestmark = pytest.mark.filterwarnings("error:anyshape leaves")
SECOND_ORDER = "gradients need gradients"


def accelerated(function, **parts):
    return anyshape.accelerate(Function(function, **parts).train())


def graphs_of(module):
    return [graph() for graph in module.forward.compiler.graphs]


def gradients(module, *inputs):
    """The result, the gradients of the inputs and the weights, and the state after the call."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    y = module(*inputs)
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    given = torch.arange(y.numel()).view(y.shape).sin().to(y.dtype)
    return y, torch.autograd.grad(y, leaves, given, allow_unused=True), module.state_dict()


def trains_natively(module, *calls, tolerance=1e-4):
    """One forward and one backward graph serve all calls."""
    module = module if isinstance(module, nn.Module) else Function(module)
    ours = anyshape.accelerate(copy.deepcopy(module.train()))
    for call in calls:
        assert_same(gradients(ours, *call), gradients(module, *call), tolerance)
    stats = [model.stats for graph in graphs_of(ours) for model in graph.models]
    assert [(s.compilations, s.fallbacks) for s in stats] == [(1, [])] * 2
    return ours


def saved_by(module, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        module(*inputs)
    return saved


def test_a_convolutional_network_with_batch_norms():
    layers = [
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3, padding=2, dilation=2, groups=8),
        nn.ConvTranspose2d(16, 6, 3, stride=2, output_padding=1, groups=2),
        nn.AvgPool2d(3, 2, 1),
        nn.Upsample(scale_factor=2),
        nn.AdaptiveAvgPool2d(1),
    ]
    trains_natively(nn.Sequential(*layers), (randn(2, 3, 13, 18),), (randn(5, 3, 21, 10),))


def test_embeddings_norms_and_a_long_sum_of_rows():
    layers = nn.Embedding(50, 24, padding_idx=3), nn.LayerNorm(24), nn.Linear(24, 70), nn.GELU()
    calls = [(torch.randint(50, shape),) for shape in ((2, 5), (9, 700), (3, 2))]
    trains_natively(nn.Sequential(*layers), *calls, tolerance=1e-3)


@pytest.mark.parametrize("kind", ["masked", "causal with shared keys"])
def test_attention(kind):
    def attend(q, k, v, mask):
        options = {"attn_mask": mask} if kind == "masked" else {"is_causal": True}
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    def call(batch, rows, keys):
        heads, mask = 4 if kind == "masked" else 2, randn(batch, 1, rows, keys) > 0
        mask[0, 0, 0] = False
        return randn(batch, 4, rows, 8), *randn(2, batch, heads, keys, 8), mask

    ours = trains_natively(attend, call(3, 5, 7), call(2, 701, 1500))
    q, *others = call(3, 5, 7)
    assert (3, 4, 5, 7) not in [x.shape for x in saved_by(ours, q.requires_grad_(), *others)]


def test_nothing_as_large_as_edges_by_features_is_stored():
    def convolve(self, x, edges, weights):
        messages = ((self.layer(x)[edges[0]] - x[edges[1]]) * weights[:, None]).relu()
        return torch.zeros_like(x).index_add(0, edges[1], messages)

    call = randn(30, 16), torch.randint(30, (2, 9000)), randn(9000)
    ours = trains_natively(Function(convolve, layer=nn.Linear(16, 16)), call, tolerance=1e-3)
    saved = saved_by(ours, call[0].requires_grad_(), call[1], call[2].requires_grad_())
    assert max(x.numel() for x in saved) <= 2 * 9000
    assert all(graph.models[0].stats.arena_bytes < 9000 * 16 * 4 for graph in graphs_of(ours))


@pytest.mark.parametrize("p", [0.1, 0.7])
def test_dropout_has_its_rate_and_scale_and_one_mask(p):
    module = accelerated(lambda x: (F.dropout(x, p), F.dropout(x, p)))
    x = torch.ones(400, 500, requires_grad=True)
    torch.manual_seed(1)
    (y, other), (later, _) = module(x), module(x)
    after = torch.get_rng_state()
    assert_same(torch.autograd.grad(y, x, torch.ones_like(y))[0], y, 0)
    assert torch.equal(after, torch.get_rng_state())
    assert_same(y.unique(), torch.tensor([0, 1 / (1 - p)]), 1e-6)
    dropped = (y == 0).double()
    for axis, count in enumerate(x.shape):
        deviations = (dropped.mean(axis) - p) / (p * (1 - p) / count) ** 0.5
        assert abs(deviations.mean()) < 0.2 and 0.85 < deviations.std() < 1.15
    for neighbour in (other, later, y.roll(1, 0), y.roll(1, 1), y.roll(16, 1)):
        assert abs((dropped * (neighbour == 0)).mean() - p * p) < 0.005
    torch.manual_seed(1)
    assert_same(module(x)[0], y, 0)
    assert not any(graph.models[0].stats.fallbacks for graph in graphs_of(module))


def test_every_random_layer_has_one_mask_in_all_passes():
    """The pass that keeps its graph repeats the call in PyTorch, so the two check each other."""

    def compute(self, x):
        y = checkpoint(self.layer, x, use_reentrant=False)
        return self.norm(F.dropout1d(y, 0.3)) * torch.randn_like(x)

    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
    module = accelerated(compute, layer=layer, norm=nn.BatchNorm1d(5))
    x = randn(3, 5, 8, requires_grad=True)
    loss, leaves = module(x).square().sum(), [x, *module.parameters()]
    native = torch.autograd.grad(loss, leaves, retain_graph=True)
    with pytest.warns(UserWarning, match=SECOND_ORDER):
        assert_same(torch.autograd.grad(loss, leaves, create_graph=True), native, 1e-3)
    assert module.norm.num_batches_tracked == 1


def test_a_checkpoint_that_is_left_to_pytorch_keeps_its_mask():
    def compute(x):
        scaled = checkpoint(lambda x: F.dropout(x * x, 0.5), x, use_reentrant=False)
        return scaled + x.detach().to(torch.float8_e5m2).float()

    x = torch.ones(200, requires_grad=True)
    with pytest.warns(UserWarning, match="float8"):
        y = accelerated(compute)(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], 2 * (y - 1))


def test_a_gradient_penalty():
    def penalized(module, x):
        y = module(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum() + y.square().sum(), module.parameters())

    module = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
    ours = anyshape.accelerate(copy.deepcopy(module))
    with pytest.warns(UserWarning, match=SECOND_ORDER):
        for x in randn(2, 5, 4, requires_grad=True):
            assert_same(penalized(ours, x), penalized(module, x))
    assert_same(ours.state_dict(), module.state_dict())


def test_an_unused_result_gives_neither_gradients_nor_nan():
    module = accelerated(lambda self, x: (x * 2, self.head(x.sqrt())), head=nn.Linear(3, 1))
    x = torch.zeros(2, 3, requires_grad=True)
    module(x)[0].sum().backward()
    assert module.head.weight.grad is None
    assert_same(x.grad, torch.full_like(x, 2))
    module(x + 4)[1].sum().backward()
    assert_same(module.head.weight.grad, torch.full((1, 3), 4.0))


def test_what_eager_mode_does_not_save_may_be_overwritten():
    module, x = accelerated(lambda x: (x + 1).sin() + x.exp()), randn(5, requires_grad=True)
    y = module(given := x.clone())
    given.detach().zero_()
    assert_same(torch.autograd.grad(y.sum(), x)[0], (x + 1).cos() + x.exp())


def test_a_loss_that_is_kept_does_not_keep_its_batch():
    module, x = anyshape.accelerate(nn.Linear(4, 2)), randn(3, 4)
    module(x.clone()).sum().backward()
    (loss := module(x).sum()).backward()
    batch = weakref.ref(x)
    del x
    gc.collect()
    assert loss.grad_fn and batch() is None


def test_a_recurrent_layer_is_trained_in_pytorch():
    module, x = Function(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(4, 6)), randn(3, 5, 4)
    with pytest.warns(UserWarning, match="recurrent layer"):
        assert_same(gradients(anyshape.accelerate(copy.deepcopy(module)), x), gradients(module, x))


def test_both_passes_use_one_large_arena():
    module = accelerated(lambda x: (x.exp() @ x.T).tanh() @ x)
    x = (randn(3000, 4) / 9).requires_grad_()
    gc.collect()  # a program that is freed takes the spare arenas with it
    for _ in range(2):
        module(x).sum().backward()
    assert all(graph.models[0].stats.arena_bytes > 4 * 3000**2 for graph in graphs_of(module))
    assert len(shared_arenas.spare) == 1
    del module
    for _ in range(3):  # Dynamo lets go in stages
        gc.collect()
    assert not shared_arenas.spare


def test_an_operator_with_an_effect():
    module, x = Function(lambda x: torch.linalg.inv(x + 9 * torch.eye(3)).exp()), randn(3, 3)
    assert_same(gradients(anyshape.accelerate(copy.deepcopy(module)), x), gradients(module, x))


def test_a_hook_may_save_a_weight_in_another_layout():
    module, x = nn.Linear(5, 3), randn(4, 5)
    ours = anyshape.accelerate(copy.deepcopy(module))
    with torch.autograd.graph.saved_tensors_hooks(lambda y: y.t().contiguous(), torch.t):
        assert_same(gradients(ours, x), gradients(module, x))


def test_a_repeated_call_ignores_an_autocast_around_the_backward_pass():
    def slope(module, x):
        y = module(x).sum()
        with torch.autocast("cpu"):
            return torch.autograd.grad(y, x, create_graph=True)

    module = Function(lambda x: (x @ x.detach().T).diagonal().sin()[:, None] * x[:, :1].detach())
    x = randn(5, 64, requires_grad=True)
    with pytest.warns(UserWarning, match=SECOND_ORDER):
        assert_same(slope(anyshape.accelerate(copy.deepcopy(module)), x), slope(module, x))


def twice(x):
    return torch.cat([F.dropout(x), F.dropout(x)], -1)


def in_a_branch(x):
    return torch.cond(x.sum() > 0, twice, lambda x: torch.cat([x, -x], -1), (x,))


@pytest.mark.parametrize(
    "compute",
    [
        in_a_branch,
        lambda x: map_rows(in_a_branch, x),
        lambda x: scan(lambda total, row: (total + 1, twice(row)), torch.zeros(()), x)[1],
    ],
    ids=["cond", "map", "scan"],
)
def test_dropout_in_a_branch_or_a_loop_has_one_mask_in_all_passes(compute):
    module, masks = accelerated(compute), []
    for rows, keeps_graph in (3, False), (5, True), (4, False):
        x = torch.ones(rows, 64, requires_grad=True)
        y = module(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=keeps_graph)
        assert_same(slope.detach(), y.detach().view(rows, 2, 64).sum(1), 0)
        masks.append(y.detach().view(-1, 64))
    assert len(torch.cat(masks).unique(dim=0)) == 2 * (3 + 5 + 4)
    stats = [model.stats for graph in graphs_of(module) for model in graph.models]
    assert [s.fallbacks for s in stats] == [[], []]


def test_a_layer_with_dropout_in_a_branch():
    def compute(self, x):
        return torch.cond(x.sum() > 0, self.layers, torch.sin, (x,))

    module = accelerated(compute, layers=nn.Sequential(nn.Linear(8, 8), nn.Dropout()))
    (y := module(torch.ones(30, 8))).sum().backward()
    assert_same(module.layers[0].bias.grad, 2.0 * (y != 0).sum(0), 0)
    assert len(graphs_of(module)[0]._weight_places) == 2  # both are still read in place


def test_other_draws_in_a_branch_are_not_compiled():
    module = accelerated(
        lambda x: torch.cond(x.sum() > 0, lambda x: x * torch.rand_like(x), torch.sin, (x,))
    )
    with pytest.warns(UserWarning, match="draw them outside"):
        module(torch.ones(9, requires_grad=True))


def test_autocast():
    module, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), randn(6, 8)
    with torch.autocast("cpu"):
        trains_natively(module, (x,), tolerance=3e-2)


def test_frozen_weights_are_trained_in_pytorch():
    layer, x = anyshape.accelerate(nn.Linear(4, 2), frozen=True), randn(3, 4)
    y = layer(x)
    with pytest.warns(UserWarning, match="frozen"):
        y.sum().backward()
    layer(x).sum().backward()
    assert_same(layer.weight.grad, 2 * x.sum(0).expand(2, 4))
    assert len(graphs_of(layer)) == 1


def test_weights_are_rounded_also_beside_a_block_under_no_grad():
    def compute(self, x):
        with torch.no_grad():
            x = x.cos()
        return self.layer(x)

    module, x = Function(compute, layer=nn.Linear(256, 256)), randn(8, 256)
    ours = anyshape.accelerate(copy.deepcopy(module), precision="int8")
    with torch.no_grad():
        rounded = ours(x)
    assert not torch.allclose(rounded, module(x), atol=1e-4)
    assert_same(ours(x).detach(), rounded, 0)
