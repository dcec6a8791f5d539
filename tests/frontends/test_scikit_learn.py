"""Models as skl2onnx exports them by default, against onnxruntime."""

import numpy as np
import onnx
import pytest
from cli.commands import report
from frontends.comparisons import agree
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import ensemble, linear_model, neighbors, neural_network, preprocessing, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import anyshape

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
X, UNSEEN = RNG.standard_normal((2, 300, 6), np.float32)
NUMBERS = X @ RNG.normal(size=6) + X[:, 0] * X[:, 1]
TWO = np.where(NUMBERS > 0, 7, 3)
THREE = np.array(["low", "middle", "high"])[np.digitize(NUMBERS, [-1, 1])]


def with_holes(x):
    return np.where(np.random.default_rng(1).random(x.shape) < 0.1, np.nan, x)


def check(estimator, y, x=X, unseen=UNSEEN):
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    model = to_onnx(estimator.fit(x, y), x[:1])
    session = agree(model, {"X": unseen}, {"X": unseen[:1]})
    assert not session._model.stats.fallbacks
    return session


@pytest.mark.parametrize("y", [TWO, THREE], ids=["two numbers", "three strings"])
@pytest.mark.parametrize(
    "kind",
    [
        linear_model.LogisticRegression,
        ensemble.RandomForestClassifier,
        ensemble.GradientBoostingClassifier,
    ],
)
def test_classifier(kind, y):
    check(kind(), y)


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (ensemble.ExtraTreesRegressor(13), NUMBERS),
        (svm.SVC(), THREE),
        (svm.SVR(), NUMBERS),
        (CalibratedClassifierCV(svm.LinearSVC(), cv=2), TWO),
        (neighbors.KNeighborsClassifier(), THREE),
        (neural_network.MLPClassifier(max_iter=5), THREE),
    ],
    ids=lambda x: type(x).__name__,
)
def test_other_models(estimator, y):
    check(estimator, y)


def test_missing_values():
    estimator = ensemble.HistGradientBoostingClassifier(max_iter=7)
    check(estimator, THREE, with_holes(X), with_holes(UNSEEN))


def test_a_tie_goes_to_the_first_class_as_in_scikit_learn():
    """In float32, ten votes of a twentieth add up to more than a half."""
    forest = ensemble.RandomForestClassifier(20, random_state=0).fit(X, TWO)
    assert (forest.predict_proba(UNSEEN) == 0.5).any()
    labels = anyshape.compile(to_onnx(forest, X[:1]))(UNSEEN)["output_label"]
    assert labels.tolist() == forest.predict(UNSEEN).tolist()


def test_a_pipeline_with_strings_in_a_session_and_in_commands(tmp_path, monkeypatch):
    towns = np.random.default_rng(2).choice(["Oslo", "Köln", "Lima"], (len(X), 2)).astype(object)
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), list(range(6))),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [6, 7]),
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression())
    types = [("x", FloatTensorType([None, 6])), ("towns", StringTensorType([None, 2]))]
    model = to_onnx(pipeline.fit(np.c_[with_holes(X), towns], THREE), initial_types=types)
    towns[::7] = "Pune"
    feed = {"x": with_holes(UNSEEN), "towns": towns.astype(str)}
    labels, odds = agree(model, feed).run(None, feed)

    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx")
    np.savez("in.npz", **feed)
    report("run m.onnx -i in.npz -o out.npz")
    with np.load("out.npz") as arrays:
        assert arrays["output_label"].tolist() == labels.tolist()
        assert arrays["output_probability.keys"].tolist() == list(odds[0])
        assert arrays["output_probability"][0].tolist() == list(odds[0].values())
    assert report("check m.onnx")["agrees"]
