"""ATen's semantics, at several sizes from one compilation. Each test covers a family."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randint, randn
from torch_modules import Function, check

import anyshape


def test_promotion_and_division():
    def compute(x, i, small):
        divisor = i * 2 + 1
        return [
            x + i, small + 300.5, small * torch.tensor(3), i / 2, i > 0.5, small < i,
            x.half() + x[0, 0].round(), torch.div(i, divisor.flip(0), rounding_mode="floor"),
            torch.div(i, -3, rounding_mode="trunc"), x // 0.3, x % -0.7, i % -3, torch.fmod(i, 3),
            i**2, 2**x, (i > 0) + (x > 0), ~i, i & 5, i >> 1, torch.where(x > 0, i, 0.5),
            x.clamp(min=i), x.long(), torch.atan2(x, i), i.sum(), (x > 0).sum(1),
        ]  # fmt: skip

    def call(*shape):
        return randn(shape), randint(-9, 9, shape), randint(0, 255, shape, dtype=torch.uint8)

    check(compute, call(3, 5), call(7, 33), call(1, 2))


def test_quotients_at_the_ends_of_a_range():
    def compute(x, i):
        mean = torch.zeros_like(x).scatter_reduce(0, i, x, "mean", include_self=False)
        return x // 3, x // -3, mean, (x * 0.0 // 2).signbit()

    check(compute, (torch.arange(-128, 128).char(), torch.arange(256) // 3))


def test_operands_that_are_converted_first():
    def compute(x, y):
        return x % 6.283, x.fmod(6.283), y.softmax(0, dtype=torch.bfloat16)

    x = torch.tensor([6.283, 12.566, -6.283, 700.0]).half()
    check(compute, (x, torch.tensor([1000.0, 1001.0, 990.0])), tolerance=1e-2)


def test_views_as_a_dtype_of_another_width():
    def compute(x):
        words = (x + 1).view(torch.int32) + 1
        return words, words.view(torch.int16) + 1, words.view(torch.int64) + 1

    check(compute, *[(randint(256, (n, 8), dtype=torch.uint8),) for n in (3, 17)])


def test_index_fill_counts_from_the_end():
    check(lambda x, i: x.index_fill(1, i, 0.5), (randn(3, 7), torch.tensor([-1, 2, -7])))


@pytest.mark.filterwarnings("ignore:anyshape leaves")
def test_sizes_of_0_and_1_that_cannot_be_traced_again(tmp_path):
    def compile_exported(function):
        free = (({0: torch.export.Dim.DYNAMIC},),)
        program = torch.export.export(Function(function), (randn(4),), dynamic_shapes=free)
        return anyshape.compile(program)

    assert compile_exported(torch.median)(randn(0)).isnan()
    anyshape.compile(Function(lambda x: x.nonzero().squeeze()), randn(4)).save(tmp_path / "m")
    model = anyshape.load(tmp_path / "m")
    assert model([1.0, 0, 1])["output"].tolist() == [0, 2]
    with pytest.raises(anyshape.InputError, match="squeeze"):
        model([1.0, 0, 0])


def test_activations_and_reductions():
    def compute(x):
        return [
            F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.selu(x), F.celu(x, 2),
            F.softplus(x, 2), F.hardswish(x), F.logsigmoid(x), x.log_softmax(0), x.logsumexp(1),
            x.std(1), x.argmax(), *x.min(0), x.norm(3, 1), x.cumsum(1), *x.cummax(1), *x.topk(2),
            *x.sort(0, descending=True), (x > 0).all(1), F.normalize(x), *x.median(1),
            torch.bucketize(x, torch.tensor([-1.0, 0.0, 0.5])), torch.cdist(x, x + 1),
        ]  # fmt: skip

    check(compute, (randn(3, 5),), (randn(6, 19),))


def test_small_and_special_arguments():
    def compute(x, image):
        resized = F.interpolate(image, (7, 9), mode="bilinear", antialias=True)
        return (-F.elu(-x)).log(), (x * -0.0).angle(), resized

    image = randn(1, 2, 10, 20)
    image[0, 0, 4, 11] = math.inf
    check(compute, (torch.logspace(-9, 1, 50), image))


def test_an_integer_linspace_truncates_its_bounds():
    check(lambda x: x + torch.linspace(4.3, 50, 50, dtype=torch.int64), (randn(50),))


def test_hypot_of_special_numbers():
    sides = torch.tensor([math.nan, math.inf, -math.inf, 0, -3, 4, 1e30])
    check(lambda x, y: torch.hypot(x[:, None], y), (sides, sides.clone()))


def test_bits_of_sizes():
    def compute(x):
        n, m = x.shape
        numbers = n & 3, n | 1, n & m, n >> 1, n << 2, 1000 >> n
        return *(x + k for k in numbers), F.pad(x, (0, -m & 7)), x.new_ones((n + 3) & -4)

    check(compute, (randn(5, 6),), (randn(10, 7),))
    check(lambda x: x * 2 if x.shape[0] & 1 else -x, (randn(5),), (randn(6),), compilations=2)


def test_options_computed_from_sizes():
    def compute(x):
        n = x.shape[0]
        whole = torch.arange(0.5, n / 2, 1.5, dtype=torch.int64)
        return F.softplus(x, n / 2), F.elu(x, 1 / n), whole, torch.searchsorted(x.sort()[0], n / 9)

    check(compute, (randn(5),), (randn(12),))
    with pytest.raises(anyshape.ModelError, match="varies"):
        anyshape.compile(Function(lambda x: x + round(x.shape[0] / 3, 1)), (randn(5),))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_tails_and_exact_exponents(dtype, tolerance):
    def compute(x, powers):
        return x.erfc().log(), powers.log2().floor(), powers.log2().ceil(), x.log2()

    x, powers = torch.linspace(-3, 9, 241, dtype=dtype), 2 ** torch.arange(-60, 60).to(dtype)
    check(compute, (x, powers), tolerance=tolerance)


def test_a_slice_may_start_where_data_says():
    def compute(x):
        n = (x[:, 0] > 0).sum().item()
        return x[n:], x[:, -n:], x.narrow(0, n // 2, 2)

    check(compute, (randn(5, 6),), (randn(9, 4),), (-randn(4, 3).abs(),))


def test_views_and_writes_to_them():
    def compute(x):
        y = x.clone()
        y[:, ::2] += 1
        y[-1] = 7
        y.t()[1:3].mul_(2)
        return [
            y, x[-2:, 1:-1], x.roll(2, 1), x.diagonal(1), x.triu(1), x.repeat(2, 1, 2),
            x.unfold(1, 3, 2), F.pad(x[None], (2, 1), "reflect"), F.pad(x, (1, -1, 0, 2), value=3),
            F.pad(x[None], (-3, 4), "reflect"), F.pad(x[None], (2, -5), "replicate"),
            x.view(-1)[: x.shape[0] // 2], torch.arange(x.shape[1], 0, -2),
            x.new_full((math.trunc(x.shape[1] * 0.5),), x.shape[0] ** -0.5),
        ]  # fmt: skip

    check(compute, (randn(4, 6),), (randn(9, 17),), (randn(5, 5),))


def test_indexing_and_sizes_that_depend_on_data():
    def compute(x, i):
        rows = i[:, None].expand(-1, x.shape[1])
        masked = x.clone()
        masked[x < 0] = 0
        return [
            x[i - 2], x[None][:, i, i % 2], masked, x[x > 0],
            x.index_put((i,), x[i], accumulate=True),
            x.scatter_reduce(0, rows, x[i] + 1, "mean", include_self=False),
            x.scatter_reduce(0, rows, x[i] + 1, "amax"),
            x.index_add(0, i, x[i], alpha=2), (x > 1).nonzero(), *i.unique(return_counts=True),
            i.bincount(), i.repeat_interleave(i),
            F.embedding_bag(i, x, torch.tensor([0, 1, 1]), mode="mean"),
        ]  # fmt: skip

    check(compute, (randn(4, 3), randint(4, (6,))), (randn(9, 5) - 9, randint(9, (20,))))


def test_only_subscripts_count_from_the_end():
    model = anyshape.compile(nn.Embedding(5, 2), (torch.tensor([0, 4]),))
    for bad, message in ((-1, "cannot be negative"), (5, "index 5 is out of range")):
        with pytest.raises(anyshape.InputError, match=message):
            model(torch.tensor([0, bad]))


def test_windows_norms_and_resizing():
    def compute(self, x):
        return [
            *(layer(x) for layer in self.layers),
            *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (3, 2)), F.interpolate(x, scale_factor=1.5),
            F.interpolate(x, (5, 7), mode="bicubic"),
            F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        ]  # fmt: skip

    layers = nn.ModuleList([
        nn.Conv2d(4, 6, 3, 2, 1, groups=2),
        nn.Conv2d(4, 4, 3, padding="same", dilation=2, groups=4),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.BatchNorm2d(4), nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4),
    ])  # fmt: skip
    layers[3].running_mean.normal_()
    check(Function(compute, layers=layers), (randn(2, 4, 9, 12),), (randn(1, 4, 14, 7),))


def test_scales_that_torch_ignores():
    def compute(x):
        resize = F.interpolate
        return [
            resize(x, None, (1.05, 2.1)), resize(x, None, (2.1, 30.0)), resize(x[0], None, 1.05),
            resize(x, None, (1.05, 3.0), "bilinear"), resize(x, None, 1.05, "bicubic"),
            resize(x, None, 1.05, "bicubic", antialias=True),
        ]  # fmt: skip

    check(compute, (randn(2, 2, 5, 6),), (randn(2, 2, 23, 11),))


def test_ties_of_a_reflected_grid():
    def compute(x, grid):
        return [F.grid_sample(x, grid, "nearest", "reflection", align) for align in (False, True)]

    steps = torch.arange(-16, 17) / 4
    check(compute, (randn(1, 2, 4, 5), torch.cartesian_prod(steps, steps).view(1, 33, 33, 2)))


def test_complex_numbers_and_fourier_transforms():
    def compute(self, x):
        turned = torch.view_as_complex(x.reshape(x.shape[0], -1, 2)) * self.turns
        spectrum = torch.fft.rfft2(x, norm="ortho")
        return [
            torch.view_as_real(turned), (turned.conj() / (turned + 2)).imag, spectrum.abs(),
            torch.fft.irfft(spectrum[:, :3] * 2, 5), torch.fft.ifft(turned, dim=0).real,
            torch.stft(x, 4, 2, window=torch.kaiser_window(4), return_complex=True).abs(),
            torch.view_as_real(2 - torch.exp(1j * x)), torch.add(x * 1j, x, alpha=2j).imag,
            (x * 1j).bool(),
        ]  # fmt: skip

    module = Function(compute, turns=torch.polar(torch.ones(4), randn(4)))
    check(module, (randn(3, 8),), (randn(6, 8),))


def test_bilinear_layer():
    module = Function(lambda self, x, y: self.layer(x, y), layer=nn.Bilinear(3, 4, 5))
    check(module, (randn(2, 6, 3), randn(2, 6, 4)), (randn(7, 3, 3), randn(7, 3, 4)))


def test_attention():
    def compute(q, k, mask):
        attend = F.scaled_dot_product_attention
        return [
            attend(q, k, k * 2, mask, enable_gqa=True),
            attend(q, k, k, is_causal=True, scale=0.3, enable_gqa=True),
            attend(q[:, 0], k[:, 0], k[:, 1], mask.float()),
        ]

    def call(batch, queries, keys):
        mask = randn(queries, keys) > 0
        mask[0] = False  # such a row gives zeros
        return randn(batch, 4, queries, 8), randn(batch, 2, keys, 8), mask

    # torch's decomposition of matmul branches on a batch of 1.
    model = check(compute, call(2, 3, 5), call(3, 17, 9), call(1, 1, 6), compilations=2)
    q, k, mask = call(2, 3, 5)
    assert model(q * torch.nan, k, mask | True)[0].isnan().all()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_take_any_length():
    module = Function(
        lambda self, x: (self.lstm(x), self.gru(x), self.rnn(x)),
        lstm=nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True, proj_size=2),
        gru=nn.GRU(3, 4),
        rnn=nn.RNN(3, 4, nonlinearity="relu", bias=False),
    )
    check(module, (randn(2, 4, 3),), (randn(5, 11, 3),), (randn(1, 1, 3),))


def test_control_flow():
    def compute(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        start = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(
            lambda n, y: y.abs().sum() < 50, lambda n, y: (n + 1, y * 2), (start, y)
        )

    check(compute, (randn(3, 2).abs(),), (-randn(5, 4).abs(),), (randn(4, 4) * 99 - 999,))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    module = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Softmax(-1)).to(dtype)
    check(module, (randn(3, 8).to(dtype),), (randn(9, 8).to(dtype),), tolerance=2e-2)


def test_operators_of_the_kit():
    def compute(x, i):
        return anyshape.ops.scatter_mean(x, i, dim=0, dim_size=x.shape[0] + 1)

    check(compute, (randn(4, 3), randint(4, (4,))), (randn(9, 5), randint(9, (9,))))


def test_unsupported_operators_are_named_with_their_lines():
    class Unlucky(nn.Module):
        def forward(self, x):
            return x.as_strided((2,), (1,)) + 1

    line = Unlucky.forward.__code__.co_firstlineno + 1
    with pytest.raises(anyshape.ModelError, match=rf"\(as_strided\) at test_lowering.py:{line}"):
        anyshape.compile(Unlucky(), randn(9)[::2])


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 2, 1), (2, 3, 1), (3, 1, 2), (3, 4, 6)]
)
def test_an_infinite_pixel_stays_in_its_transposed_windows(size, stride, dilation):
    layer = torch.nn.ConvTranspose2d(4, 6, size, stride, dilation=dilation, groups=2).eval()
    x = randn(2, 4, 5, 6)
    x[0, 1, 2, 3] = torch.inf
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # which multiplies by gaps
        check(layer, (x,))


def test_samples_and_pools_put_special_numbers_where_eager_mode_does():
    def compute(x, grid):
        paddings = ("zeros", "border", "reflection")
        return [
            *(F.grid_sample(x, grid, "bilinear", each, False) for each in paddings),
            *(
                F.grid_sample(x[:, None], grid[:, None, :, :, [0, 1, 0]], "bilinear", each, False)
                for each in paddings
            ),
            F.interpolate(x, scale_factor=1.7, mode="bilinear"),
            F.max_pool2d(x, 3, return_indices=True),
            F.adaptive_max_pool2d(x, 2, return_indices=True),
        ]

    def call(*shape):
        x, grid = randn(shape), randn(shape[0], 9, 7, 2)
        for tensor in (x, grid):
            for special in (math.nan, math.inf, -math.inf):
                tensor[torch.rand(tensor.shape) < 0.05] = special
        return x, grid

    check(compute, call(2, 3, 6, 7), call(3, 9, 10, 5))
