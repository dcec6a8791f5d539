"""Convolution and pooling."""

import numpy as np
import pytest
from frontends.layers.single_node import between, calls, check, fed, model_of, numbers, random
from frontends.text_models import parse
from fuzz import oracle

import anyshape

IMAGES = calls("n d h w", (1, 5, 7, 9), (2, 6, 12, 8), (3, 5, 9, 19))
AXES = ("d", "h", "w")


def image(channels, rank=2, dtype=np.float32):
    return fed("n", channels, *AXES[-rank:], dtype=dtype)


@pytest.mark.parametrize(
    ("channels", "weights", "attributes"),
    [
        (3, (20, 3, 3, 3), {"pads": [1, 1, 1, 1]}),
        (32, (48, 32, 1, 1), {"strides": [2, 2]}),
        (16, (16, 16, 3, 2), {"pads": [2, 0, 1, 3], "strides": [2, 3], "dilations": [2, 1]}),
        (5, (7, 5, 4), {"auto_pad": "SAME_UPPER", "strides": [3]}),
        (5, (7, 5, 2, 3), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
        (2, (3, 2, 2, 3, 2), {"auto_pad": "VALID"}),
        (6, (9, 2, 3, 3), {"group": 3, "pads": [1, 1, 1, 1]}),
        (24, (24, 1, 3, 3), {"group": 24, "pads": [1, 1, 1, 1], "strides": [2, 2]}),
        (5, (10, 1, 3), {"group": 5}),
    ],
)
def test_conv(channels, weights, attributes):
    operands = [image(channels, len(weights) - 2), random(*weights), random(weights[0])]
    check("Conv", operands, IMAGES, **attributes)


def test_conv_with_every_size_dynamic():
    sizes = calls("n c m k w", (1, 3, 4, 2, 9), (2, 17, 33, 5, 5), (0, 2, 2, 1, 3))
    check("Conv", [fed("n", "c", "w"), fed("m", "c", "k"), fed("m")], sizes)


def test_conv_refuses_an_image_smaller_than_its_kernel():
    model = anyshape.compile(model_of("Conv", [image(1), random(2, 1, 5, 5)]))
    with pytest.raises(anyshape.InputError, match="window must fit"):
        model(random(1, 1, 4, 9))
    assert model(random(1, 1, 5, 9))["y0"].shape == (1, 2, 1, 5)


@pytest.mark.parametrize(
    ("weights", "attributes", "message"),
    [
        ((2, 3, 3, 3), {}, "agree on channels"),
        ((2, 4, 3), {}, "rank 4"),
        ((3, 2, 3, 3), {"group": 2}, "groups"),
        ((2, 4, 3, 3), {"strides": [0, 1]}, "strides"),
        ((2, 4, 3, 3), {"pads": [1, 1]}, "pads"),
        ((2, 4, 3, 3), {"kernel_shape": [2, 2]}, "kernel_shape"),
    ],
)
def test_malformed_conv_is_refused(weights, attributes, message):
    with pytest.raises(anyshape.ModelError, match=message):
        anyshape.compile(model_of("Conv", [image(4), random(*weights)], **attributes))


@pytest.mark.parametrize(
    ("weights", "attributes"),
    [
        ((16, 8, 16), {"strides": [8], "pads": [4, 4]}),
        ((4, 5, 2, 2), {"strides": [2, 2]}),
        ((4, 5, 3, 3), {"strides": [2, 3], "pads": [1, 0, 1, 2], "output_padding": [1, 2]}),
        ((4, 5, 1, 3), {"strides": [3, 2], "dilations": [1, 2], "output_padding": [2, 0]}),
        ((6, 2, 3, 4), {"strides": [2, 2], "group": 2, "auto_pad": "SAME_UPPER"}),
        ((6, 1, 4, 3), {"strides": [2, 2], "group": 6, "auto_pad": "SAME_LOWER"}),
        ((2, 3, 2, 3, 2), {"strides": [1, 2, 2]}),
    ],
)
def test_conv_transpose(weights, attributes):
    bias = random(weights[1] * attributes.get("group", 1))
    operands = [image(weights[0], len(weights) - 2), random(*weights), bias]
    check("ConvTranspose", operands, IMAGES, **attributes)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_with_a_stride_above_the_kernel(mode):
    operands = [image(2, 1), random(2, 2, 1)]
    check("Conv", operands, calls("n w", (1, 4), (1, 5), (2, 6)), strides=[3], auto_pad=mode)

    def result(op_type, length):
        proto = model_of(op_type, [image(1, 1), np.float32([[[1]]])], strides=[5], auto_pad=mode)
        x = np.arange(1, length + 1, dtype=np.float32)
        return anyshape.compile(proto)(x[None, None])["y0"].ravel().tolist()

    # onnxruntime gives [2, 7], and leaves out the last four zeros.
    assert result("Conv", 10) == [1, 6]
    assert result("ConvTranspose", 2) == [1, 0, 0, 0, 0, 2, 0, 0, 0, 0]


def test_deform_conv():
    offsets, mask = fed("n", 2 * 9 * 2, "h", "w"), fed("n", 2 * 9, "h", "w")
    operands = [image(4), random(6, 2, 3, 3), offsets, random(6), mask]
    check("DeformConv", operands, IMAGES, pads=[1] * 4, group=2, offset_group=2)


POOLS = [
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 0, 1], "ceil_mode": 1},
    {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1},
    {"kernel_shape": [3, 4], "strides": [2, 3], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [2, 2, 3], "dilations": [2, 1, 2]},
]


@pytest.mark.parametrize("window", POOLS)
@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
def test_pool(op_type, options, window):
    check(op_type, [image(5, len(window["kernel_shape"]))], IMAGES, **window, **options)


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("MaxPool", {"outputs": 2}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("AveragePool", {"count_include_pad": 1, "opset": 17}),
        ("LpPool", {}),
    ],
)
def test_a_pool_window_may_exceed_its_input(op_type, options, ceil_mode):
    window = {"kernel_shape": [7, 2], "strides": [2, 2], "pads": [1, 0, 0, 0]}
    proto = model_of(op_type, [image(3)], ceil_mode=ceil_mode, **window, **options)
    model = anyshape.compile(proto)
    for height, width, count in [(9, 4, 2 + ceil_mode), (6, 1, 1), (5, 5, 1), (4, 2, 0), (3, 1, 0)]:
        feed = {"x0": random(2, 3, height, width)}
        for got, want in zip(model(feed).values(), *oracle.answers(proto, [feed]), strict=True):
            assert got.shape[2] == count
            np.testing.assert_allclose(got, want, 1e-5, 1e-6, strict=True)
        assert height != 9 or model.stats.compilations == 1
    with pytest.raises(anyshape.InputError, match="window is too large"):
        model(random(1, 3, 2, 4))


@pytest.mark.parametrize("sides", ["h, w", "5, 3"])
def test_a_small_image_passes_through_many_pools(sides):
    layers = " ".join(
        f"""c{i} = Conv<pads = [1, 1, 1, 1]>(x{i}, filters)
        x{i + 1} = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c{i})"""
        for i in range(5)
    )
    inputs = f"float[1, 2, {sides}] x0, float[2, 2, 3, 3] filters"
    proto = parse(f"vgg ({inputs}) => (float[?, ?, ?, ?] x5) {{ {layers} }}")
    feed = {"x0": random(1, 2, 5, 3), "filters": random(2, 2, 3, 3)}
    ((want,),) = oracle.answers(proto, [feed])
    np.testing.assert_allclose(anyshape.compile(proto)(feed)["x5"], want, 1e-4, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_max_pool_of_many_channels(dtype):
    check("MaxPool", [image(40, dtype=dtype)], IMAGES, **POOLS[0])


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pool(op_type):
    check(op_type, [image(19)], IMAGES)


def test_max_unpool():
    def distinct(shape, _):
        return numbers(shape).permutation(4 * np.prod(shape))[: np.prod(shape)]

    indices = fed("n", 2, "h", "w", dtype=np.int64, make=distinct)
    check("MaxUnpool", [image(2), indices], IMAGES, kernel_shape=[2, 2], strides=[2, 2])


def test_col2im():
    extent = fed(2, dtype=np.int64, make=lambda _, sizes: [sizes["h"], sizes["w"]])
    sizes = calls("n h w blocks", (1, 4, 5, 4 * 2), (2, 3, 8, 3 * 4))
    operands = [fed("n", 12, "blocks", make=between(0, 1)), extent, np.array([3, 2])]
    check("Col2Im", operands, sizes, pads=[1, 0, 1, 0], strides=[1, 2])
