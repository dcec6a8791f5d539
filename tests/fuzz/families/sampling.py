"""Large windows, folds, and samples at coordinates that are data."""

import numpy as np

from fuzz.families.layers import image, window
from fuzz.sketch import require
from fuzz.steps import step
from fuzz.tensors import FLOAT32, ONE, count, fixed


@step()
def wide_pool(g, x):
    """Windows that overlap enough to be reduced in stages."""
    x = image(g, x, spatial=(1, 2))
    sizes = [g.pick(64, 77, 140, 301)] if x.rank == 3 else [g.pick(8, 13, 35), g.pick(9, 17)]
    options = {
        "kernel_shape": sizes,
        "pads": [size // 2 for size in sizes] * 2,
        "strides": [g.pick(1, 1, 2) for _ in sizes],
        "ceil_mode": g.pick(None, 1),
    }
    if g.chance(0.5):
        return g.op("AveragePool", x, count_include_pad=g.pick(0, 1), **options)
    if g.chance(0.3) and min(map(min, x.shape[2:])) > 1:
        options |= {"dilations": [2] * len(sizes), "ceil_mode": None}
        x = g.op("Pad", x, pads=[0, 0, *sizes, 0, 0, *[0] * len(sizes)])
    return g.op("MaxPool", x, **options)


@step()
def fold(g, x):
    x = image(g, x, spatial=(2, 2, 3))
    options = window(g, x, dilates=x.rank == 4)
    block, rank = options.pop("kernel_shape"), x.rank - 2
    spans = (np.array(block) - 1) * (options["dilations"] or 1) + 1
    padded = np.array(x.shape[2:]).T + np.reshape(options["pads"], (2, rank)).sum(0)
    blocks = tuple(((padded - spans) // options["strides"] + 1).prod(1).tolist())
    columns = g.input((x.shape[0], fixed(g.pick(1, 3) * int(np.prod(block))), blocks), FLOAT32)
    lengths = g.vector(*(g.size(x, axis) for axis in range(2, x.rank)))
    return g.op("Col2Im", columns, lengths, g.constant(block), **options)


@step()
def sparse_samples(g, x):
    """In some feeds there are so few points that the image is not transposed."""
    require(x.is_float)
    sides = [tuple(g.pick(2, 9, 33, 64) for _ in ONE) for _ in range(2)]
    x = g.input((g.pick(ONE, fixed(2)), fixed(g.pick(1, 8, 17)), *sides), FLOAT32)
    grid = g.input((x.shape[0], g.free_dim(x.shape[:2]), ONE, fixed(2)), FLOAT32)
    mode = g.pick("linear", "nearest") if g.opset >= 20 else g.pick("bilinear", "nearest")
    padding = g.pick("zeros", "border", "zeros" if mode == "nearest" else "reflection")
    return g.op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=g.pick(0, 1))


@step()
def regions(g, x):
    require(g.opset >= 16)
    x = image(g, x, least=2, spatial=(2,))
    require(max(x.shape[2] + x.shape[3]) <= 65)  # a coordinate's error grows with the side
    many = g.free_dim((x.shape[1], fixed(16)))
    require(count([many]).all())
    starts, sides = (g.op("Abs", g.input((many, fixed(2)), FLOAT32)) for _ in range(2))
    boxes = g.op("Concat", starts, g.op("Add", starts, g.op("Add", sides, 1)), axis=1)
    owners = g.indices((many,), x.shape[0], negative=False)
    options = {"output_height": g.pick(1, 2, 4), "output_width": g.pick(1, 4)}
    return g.op("RoiAlign", x, boxes, owners, sampling_ratio=g.pick(0, 1, 2), **options)
