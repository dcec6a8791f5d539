"""Resize, GridSample, RoiAlign and NonMaxSuppression."""

import numpy as np
import pytest
from frontends.layers.single_node import between, calls, check, fed, floats, model_of, random

import anyshape

IMAGES = calls("n h w p q", (1, 10, 5, 7, 9), (2, 3, 20, 4, 3), (1, 30, 7, 1, 13), (2, 2, 2, 6, 2))
TRANSFORMATIONS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]


def image(channels=3):
    return fed("n", channels, "h", "w")


def output_sizes(*names):
    return fed(len(names), dtype=np.int64, make=lambda _, s: [s.get(name, name) for name in names])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", [*TRANSFORMATIONS, "half_pixel_symmetric"])
def test_resize_by_fractions(mode, transformation):
    """In float32, 10 * 0.7 rounds up to 7."""
    options = {"mode": mode, "coordinate_transformation_mode": transformation}
    check("Resize", [image(), None, floats(1, 1, 0.7, 1.5)], IMAGES, **options)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric"])
def test_nearest_by_whole_scales(rounding, transformation):
    options = {"nearest_mode": rounding, "coordinate_transformation_mode": transformation}
    check("Resize", [image(17), None, floats(1, 1, 2, 3)], IMAGES, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        {"mode": "linear", "antialias": 1, "exclude_outside": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_smaller"},
    ],
)
def test_resize_to_sizes_given_in_the_call(options):
    operands = [image(16), None, None, output_sizes("p", "q")]
    check("Resize", operands, IMAGES, axes=[2, 3], **options)


def test_resize_by_scales_given_in_the_call():
    scales = fed(4, make=lambda _, sizes: [1, 1, sizes["p"] / 3, sizes["q"] / 3])
    check("Resize", [image(), None, scales], IMAGES, mode="linear")


def test_crop_and_resize():
    operands = [
        image(),
        floats(0, 0, 0.1, -0.3, 1, 1, 1.3, 0.9),
        None,
        output_sizes("n", 3, "p", 6),
    ]
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    check("Resize", operands, IMAGES, mode="linear", **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_opsets(mode):
    check("Upsample", [image()], IMAGES, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    check("Resize", [image(), floats(1, 1, 0.6, 2.5)], IMAGES, opset=10, mode=mode)


def test_scale_must_be_positive():
    model = anyshape.compile(model_of("Resize", [fed("n"), None, fed(1)]))
    with pytest.raises(anyshape.InputError, match="scale must be positive"):
        model(random(4), floats(-2))


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize(
    ("padding", "aligned"), [("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1)]
)
def test_grid_sample(mode, padding, aligned):
    operands = [image(), fed("n", "p", "q", 2)]
    check("GridSample", operands, IMAGES, mode=mode, padding_mode=padding, align_corners=aligned)


def test_grid_sample_of_a_volume():
    check("GridSample", [fed("n", 2, "h", 3, "w"), fed("n", "p", 2, "q", 3)], IMAGES)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
def test_roi_align(ratio, transformation):
    def corners(shape, sizes):
        return np.sort(between(-4, 30)((shape[0], 2, 2), sizes), 1)

    operands = [image(5), fed("p", 4, make=corners), fed("p", dtype=np.int64, make=between(0, "n"))]
    options = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio}
    sizes = [*IMAGES, {**IMAGES[0], "p": 0}]
    check("RoiAlign", operands, sizes, coordinate_transformation_mode=transformation, **options)


@pytest.mark.parametrize(("centred", "floor"), [(0, floats(0.5)), (1, None)])
def test_non_max_suppression(centred, floor):
    sizes = calls("n k boxes most", (1, 1, 9, 3), (2, 3, 70, 2**62), (1, 2, 0, 5), (1, 2, 5, 0))
    most = fed(1, dtype=np.int64, make=lambda _, sizes: [sizes["most"]])
    boxes, scores = fed("n", "boxes", 4, make=between(0, 9)), fed("n", "k", "boxes")
    operands = [boxes, scores, most, floats(0.3), floor]
    check("NonMaxSuppression", operands, sizes, center_point_box=centred)
