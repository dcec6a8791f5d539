"""NaN, infinity, empty axes and fractions, where the obvious formula is not what ONNX means."""

import itertools

import numpy as np
import pytest
from frontends.layers.single_node import calls, check, compare, fed, model_of, random
from frontends.text_models import Interpreted, parse

import anyshape


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(("axis", "last"), [(0, 0), (1, 0), (1, 1)])
def test_a_nan_is_the_extreme_as_in_numpy(op_type, axis, last):
    short = np.float32([*itertools.product([np.nan, -np.inf, np.inf, 1], repeat=3)])
    long = np.where(random(9, 70, dtype=bool), random(9, 70), np.nan)
    model = anyshape.compile(model_of(op_type, [fed("n", "m")], axis=axis, select_last_index=last))
    find = getattr(np, op_type.lower())
    for x in (short, long):
        want = x.shape[1] - 1 - find(x[:, ::-1], 1) if last else find(x, 1)
        (got,) = model(x if axis else x.T.copy()).values()
        assert got.ravel().tolist() == want.tolist()


@pytest.mark.parametrize("op_type", ["Elu", "Selu", "Celu"])
def test_exponential_units_keep_the_digits_of_small_numbers(op_type):
    x = np.float32([-1e-12, -1e-7, -1e-4, -0.3, -90])
    options = {"alpha": 1.0} | ({"gamma": 1.0} if op_type == "Selu" else {})
    model = anyshape.compile(model_of(op_type, [fed("n")], **options))
    np.testing.assert_allclose(model(x)["y0"], np.expm1(x.astype(float)), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_the_mean_of_nothing_is_zero(dtype):
    operands = [fed("n", "m", dtype=dtype), np.array([1])]
    check("ReduceMean", operands, calls("n m", (2, 0), (3, 1), (0, 0)))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.float32])
@pytest.mark.parametrize(("bias", "lambd"), [(1.5, 1.5), (-0.25, 0.0), (2.0, 3.0), (0.5, -1.5)])
def test_shrink_takes_fractions_on_integers(dtype, bias, lambd):
    x = np.arange(0 if dtype is np.uint8 else -6, 7).astype(dtype)
    compare(model_of("Shrink", [fed("n", dtype=dtype)], bias=bias, lambd=lambd), [{"x0": x}])


def test_shrink_keeps_the_digits_of_large_integers():
    model = anyshape.compile(model_of("Shrink", [fed("n", dtype=np.int64)], bias=1.5))
    assert model(np.array([2**60 + 1, -(2**60)]))["y0"].tolist() == [2**60 - 1, 2 - 2**60]


@pytest.mark.parametrize(
    ("dtype", "bounds", "options"),
    [
        (np.float32, [], {"opset": 9, "min": 0.0}),
        (np.float32, [], {"opset": 9, "max": 1.0}),
        (np.float16, [], {"opset": 9}),
        (np.float32, [None, np.float32(1)], {}),
        (np.float32, [np.float32(-np.inf)], {}),
        (np.float16, [], {}),
        (np.float64, [], {}),
    ],
)
def test_a_missing_bound_of_clip_is_finite(dtype, bounds, options):
    feed = {"x0": np.array([np.inf, -np.inf, np.nan, 0.5], dtype)}
    compare(model_of("Clip", [fed("n", dtype=dtype), *bounds], **options), [feed], tolerance=0)


def test_a_size_stays_symbolic_through_a_clip_with_one_bound():
    proto = parse("""sizes (float[n] x) => (float[?] y) <float two = {2}> {
        s = Shape(x)  f = Cast<to = 1>(s)  c = Clip(f, two)  i = Cast<to = 7>(c)
        y = ConstantOfShape(i)
    }""")
    assert Interpreted(proto).output_shapes == [["max(n, 2)"]]


def test_mean_variance_normalization_far_from_zero():
    model = model_of("MeanVarianceNormalization", [fed("n", "m")], axes=[1])
    compare(model, [{"x0": 1000 + np.float32([[0.25, 0.5, 0.75], [0, 0.125, 1]])}], 1e-3)


def test_a_label_encoder_finds_nan_among_its_keys():
    labels = {"keys_floats": [1.0, np.nan], "values_int64s": [5, 7], "default_int64": -1}
    model = model_of("LabelEncoder", [fed("n")], domain="ai.onnx.ml", **labels)
    model.opset_import[-1].version = 4
    assert anyshape.compile(model)(np.float32([1, np.nan, 3]))["y0"].tolist() == [5, 7, -1]


def test_a_tree_sums_fractions_for_integer_features():
    leaf = dict.fromkeys("treeids nodeids featureids truenodeids falsenodeids".split(), (0,))
    model = model_of(
        "TreeEnsembleRegressor",
        [fed("n", 1, dtype=np.int64)],
        domain="ai.onnx.ml",
        **{f"nodes_{name}": ids for name, ids in leaf.items()},
        **{f"target_{name}": [0] for name in ("treeids", "nodeids", "ids")},
        nodes_modes=["LEAF"],
        nodes_values=[0.0],
        target_weights=[1.5],
        n_targets=1,
    )
    model.opset_import[-1].version = 3
    assert anyshape.compile(model)(np.array([[4]]))["y0"].tolist() == [[1.5]]
