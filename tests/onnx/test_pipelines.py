"""The steps in front of a model, and our models in skl2onnx's own conversions."""

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, model_selection, multiclass, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from jaxsmo import SVC, SVR, GridSearchCV, LinearSVC, LinearSVR, OneClassSVM, to_onnx
from jaxsmo.files.steps import Columns, Scaler
from jaxsmo.onnx.converters import skl2onnx
from tests.onnx.serving import assert_agrees, blobs, served, session_of

X, y, T = blobs()
NAMES = np.array(["no", "yes", "maybe"])
X32, T32 = X.astype(np.float32), T.astype(np.float32)


def table_of(rows):
    table = pd.DataFrame(rows[:, :2], columns=["monthly income", "label"])
    table.insert(1, "home", np.where(rows[:, 2] > 1, "own", "for free"))
    return table.assign(città=np.where(rows[:, 3] > 1, "Forlì", "Roma"))


@pytest.mark.parametrize(
    "step",
    [
        preprocessing.StandardScaler(),
        preprocessing.StandardScaler(with_mean=False),
        preprocessing.StandardScaler(with_std=False),
        preprocessing.MinMaxScaler(),
        preprocessing.MinMaxScaler((-1, 2), clip=True),
        preprocessing.MaxAbsScaler(),
        preprocessing.MaxAbsScaler(clip=True),
        preprocessing.RobustScaler(),
        preprocessing.RobustScaler(with_centering=False, with_scaling=False),
        *map(preprocessing.Normalizer, ["l1", "l2", "max"]),
        Scaler(),
        Scaler("standard"),
    ],
    ids=str,
)
def test_every_scaler(step):
    model = make_pipeline(step, "passthrough", SVC(C=100)).fit(X, y)
    assert_agrees(model, np.vstack([T, -T, np.zeros(4)]))


@pytest.mark.parametrize("fitted", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["StandardScaler", "MinMaxScaler", "RobustScaler"])
def test_a_scaler_rounds_float32_rows_as_scikit_learn_does(kind, fitted):
    model = make_pipeline(getattr(preprocessing, kind)(), SVC(C=100))
    model.fit((X + 1e4).astype(fitted), y)
    assert_agrees(model, T32 + 1e4, to_onnx(model, T32))


@pytest.mark.filterwarnings("ignore:Skipping features")
@pytest.mark.parametrize(
    "options",
    [{}, {"add_indicator": True}, {"keep_empty_features": True}, {"missing_values": -1.0}],
    ids=str,
)
def test_imputation(options):
    mark = options.get("missing_values", np.nan)
    rows, tests = np.where(X > 2, mark, X), np.where(T < 0.3, mark, T)
    rows[:, 1] = mark
    model = make_pipeline(SimpleImputer(strategy="median", **options), SVC()).fit(rows, y)
    assert_agrees(model, tests)


def test_text_columns_are_inputs_under_their_own_names():
    model = make_pipeline(Columns(), Scaler(), SVC()).fit(table_of(X), NAMES[y])
    exported, tests = to_onnx(model), table_of(T)
    inputs = {each.name: each.type for each in session_of(exported).get_inputs()}
    assert list(inputs) == list(tests)
    assert [each.name for each in exported.graph.output] == ["label.output", "scores"]
    assert list(inputs.values()) == ["tensor(double)", "tensor(string)"] * 2
    tests.loc[:5, "home"] = [" own", "OWN ", "For Free", "for_free", "rent", ""]
    tests.loc[:1, "città"] = ["Forli\u0300", "FORLÌ"]
    with pytest.warns(UserWarning, match="did not see"):
        expected = model.predict(tests), model.decision_function(tests)
    labels, scores = served(exported, tests).values()
    assert labels.tolist() == expected[0].tolist()
    np.testing.assert_allclose(scores, expected[1], atol=1e-10)


def test_a_sample_table_gives_an_input_for_each_column_of_the_fit():
    names = ["a b", "a_b", "c", "d"]
    model = make_pipeline(preprocessing.StandardScaler(), SVR())
    model.fit(pd.DataFrame(X, columns=names), y)
    tests = pd.DataFrame(T, columns=names)
    assert_agrees(model, tests, to_onnx(model, tests[names[::-1]].assign(other=1)))
    with pytest.raises(ValueError, match="lacks the columns 'd'"):
        to_onnx(model, tests[names[:3]])


def test_steps_that_only_skl2onnx_knows():
    inner = make_pipeline(PCA(3), SVC(probability=True))
    assert_agrees(make_pipeline(preprocessing.StandardScaler(), inner).fit(X, y), T)
    rows, tests = (table_of(part).set_axis(["a", "b c", "d", "e"], axis=1) for part in (X, T))
    rows.loc[:3, "a"] = tests.loc[:3, "a"] = np.nan
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), ["a", "d"]),
        (preprocessing.OneHotEncoder(), ["b c", "e"]),
    )
    model = make_pipeline(columns, SVC()).fit(rows, y)
    assert_agrees(model, tests, to_onnx(model, rows))
    with pytest.raises(ValueError, match="needs sample rows"):
        to_onnx(model)
    bins = preprocessing.KBinsDiscretizer(encode="onehot-dense")
    assert_agrees(make_pipeline(bins, SVC()).fit(X, y), T)


def test_texts_are_one_input_of_strings():
    texts = ["good film", "bad film", "very good", "very bad"]
    model = make_pipeline(TfidfVectorizer(lowercase=False), LinearSVC()).fit(texts, [1, 0, 1, 0])
    labels, scores = served(to_onnx(model, texts), np.array(texts, object)[:, None]).values()
    assert labels.tolist() == [1, 0, 1, 0]
    np.testing.assert_allclose(scores, model.decision_function(texts), atol=1e-6)


@pytest.mark.parametrize("kind", [GridSearchCV, model_selection.GridSearchCV])
def test_a_search_is_its_best_model(kind):
    search = kind(SVC(probability=True), {"C": [1, 10]}, cv=2).fit(X, NAMES[y])
    assert_agrees(search, T)
    found = served(skl2onnx.to_onnx(search, X32, options={"zipmap": False}), T32)
    assert found["label"].tolist() == search.predict(T32).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("labels", [NAMES[y], y > 0, y * 2.0], ids=["text", "bool", "float"])
def test_skl2onnx_maps_probabilities_from_their_classes(labels, dtype):
    model = make_pipeline(PCA(3), SVC(probability=True)).fit(X, labels)
    found, maps = served(skl2onnx.to_onnx(model, X.astype(dtype)), T.astype(dtype)).values()
    assert found.tolist() == model.predict(T).tolist()
    shares = [[row[label] for label in model.classes_.tolist()] for row in maps]
    np.testing.assert_allclose(shares, model.predict_proba(T), atol=1e-5)


def test_the_options_of_skl2onnx():
    model = SVC(probability=True).fit(X, NAMES[y])

    def outputs(**options):
        return list(served(skl2onnx.to_onnx(model, X, options=options), T).values())

    np.testing.assert_allclose(outputs(zipmap=False)[1], model.predict_proba(T), atol=1e-10)
    columns = np.transpose(outputs(zipmap="columns")[1:])
    np.testing.assert_allclose(columns, model.predict_proba(T), atol=1e-10)
    scores = outputs(zipmap=False, raw_scores=True)[1]
    np.testing.assert_allclose(scores, model.decision_function(T), atol=1e-10)
    for is_mapped in (False, True):
        places = outputs(zipmap=is_mapped, nocl=True)[0]
        assert model.classes_[places].tolist() == model.predict(T).tolist()
    assert outputs(zipmap=False, output_class_labels=True)[2].tolist() == sorted(NAMES)


@pytest.mark.parametrize("model", [SVC(), LinearSVC()], ids=str)
def test_skl2onnx_gets_a_score_for_each_of_two_classes(model):
    labels, scores = served(skl2onnx.to_onnx(model.fit(X, y > 0), X32), T32).values()
    assert labels.tolist() == model.predict(T32).tolist()
    np.testing.assert_allclose(scores, np.outer(model.decision_function(T32), [-1, 1]), atol=1e-6)


@pytest.mark.parametrize("model", [SVR(), LinearSVR(), OneClassSVM()], ids=str)
def test_skl2onnx_gets_a_column_of_predictions(model):
    first, *_ = served(skl2onnx.to_onnx(model.fit(X, y), X32), T32).values()
    np.testing.assert_allclose(first, model.predict(T32)[:, None], atol=1e-6)


def test_skl2onnx_converts_the_command_lines_steps():
    model = make_pipeline(Columns(), Scaler(), SVR()).fit(table_of(X), y)
    tests = table_of(T).rename(columns={"monthly income": "monthly_income"}).iloc[:, ::-1]
    (found,) = served(skl2onnx.to_onnx(model, tests), tests).values()
    np.testing.assert_allclose(found[:, 0], model.predict(tests), atol=1e-10)


@pytest.mark.parametrize("labels", [y, y % 2], ids=["three", "two"])
@pytest.mark.parametrize(
    "model",
    [
        multiclass.OneVsRestClassifier(SVC(probability=True)),
        CalibratedClassifierCV(SVC(), cv=2),
        CalibratedClassifierCV(LinearSVC(), cv=2),
        ensemble.BaggingClassifier(SVC(probability=True), 2, random_state=0),
        ensemble.VotingClassifier(
            [("a", SVC(probability=True)), ("b", LogisticRegression())],
            voting="soft",
            flatten_transform=False,
        ),
        ensemble.StackingClassifier([("a", SVC(probability=True))], cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_inside_scikit_learns_ensembles(model, labels):
    model.fit(X, labels)
    for exported in (skl2onnx.to_onnx(model, X32, options={"zipmap": False}), to_onnx(model, X32)):
        _, shares = served(exported, T32).values()
        np.testing.assert_allclose(shares, model.predict_proba(T32), atol=1e-4)


def test_inside_an_ensemble_of_regressions():
    model = ensemble.VotingRegressor([("a", SVR()), ("b", LinearSVR())]).fit(X, y)
    (found,) = served(skl2onnx.to_onnx(model, X32), T32).values()
    np.testing.assert_allclose(found[:, 0], model.predict(T32), atol=1e-5)
