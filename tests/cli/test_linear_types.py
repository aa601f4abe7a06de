"""The linear models on the command line and in model files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

import jaxsmo
from jaxsmo import LinearSVC, LinearSVR

X, y = load_iris(return_X_y=True)


@pytest.fixture(autouse=True)
def rows(run):
    dump_svmlight_file(X, y, "rows", zero_based=False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-s linear-svc -c 2", LinearSVC(C=2)),
        (
            "-s linear-svc -t 0 --loss hinge --no-intercept",
            LinearSVC("l2", "hinge", fit_intercept=False),
        ),
        (
            "-s linear-svc --weight 1=3 --intercept-scaling 5",
            LinearSVC(class_weight={1: 3}, intercept_scaling=5),
        ),
        (
            "-s linear-svr -p 0.1 --loss squared-epsilon-insensitive",
            LinearSVR(epsilon=0.1, loss="squared_epsilon_insensitive"),
        ),
    ],
)
def test_train_and_predict_give_the_estimators_results(run, options, expected):
    facts = run(f"train {options} --json rows model").facts
    assert facts["converged"] and facts["duality_gap"] <= 1e-4 and facts["loss"] == expected.loss
    assert_allclose(jaxsmo.load("model").coef_, expected.fit(sparse.csr_array(X), y).coef_)
    assert_allclose(run("predict --json rows model").facts["predictions"], expected.predict(X))
    assert run("info --json model").facts["training_rows"] == len(X)


def test_rows_of_another_width_score_as_if_the_columns_were_zero(run):
    run("train -s linear-svc -q rows model")
    dump_svmlight_file(np.c_[X, X], y, "wide", zero_based=False)
    dump_svmlight_file(X[:, :3], y, "narrow", zero_based=False)
    for name, rows in (("wide", X), ("narrow", X * [1, 1, 1, 0])):
        scores = run(f"predict --json --scores {name} model").facts["scores"]
        assert_allclose(scores, jaxsmo.load("model").decision_function(rows))


def test_search_cross_validation_and_plots(run, tmp_path):
    assert run("search -s linear-svc --json rows model").facts["cv_accuracy"] > 0.9
    assert run("train -s linear-svc -v 3 --json rows").facts["cv_accuracy"] > 0.9
    assert run("search -s linear-svr --json rows regression").facts["cv_r2"] > 0.9
    for name in ("model", "regression"):
        assert (
            not run(f"plot rows {name} {name}.png").status and (tmp_path / f"{name}.png").exists()
        )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train -s linear-svc -t rbf rows other", "only the linear kernel"),
        ("train -s linear-svr --loss hinge rows other", "'loss'"),
        ("train -s linear-svc --checkpoint state rows other", "no --checkpoint"),
        ("export model other", "needs support vectors"),
        ("predict --probabilities rows model", "no probabilities"),
    ],
)
def test_what_they_cannot_do_is_refused(run, line, words):
    run("train -s linear-svc -q rows model")
    assert words in run(line).err


@pytest.mark.parametrize(
    "fit",
    [
        lambda: LinearSVC().fit(X, np.array(["a", "b", "c"])[y]),
        lambda: LinearSVC(fit_intercept=False).fit(X, y > 0).sparsify(),
        lambda: LinearSVC().fit(X, np.eye(3, dtype=bool)[y]),
        lambda: make_pipeline(MaxAbsScaler(), LinearSVR()).fit(X, y),
        lambda: LinearSVR().fit(X, np.c_[y, -y]),
    ],
)
def test_a_model_file_gives_the_same_predictions(fit, tmp_path):
    jaxsmo.save(model := fit(), path := tmp_path / "model")
    assert_array_equal(jaxsmo.load(path).predict(X), model.predict(X), strict=True)
    assert path.stat().st_size < 4000


@pytest.mark.parametrize("name", ["coef_", "intercept_", "classes_"])
def test_a_file_that_contradicts_itself_is_refused(name, tmp_path):
    model = LinearSVC().fit(X, y)
    setattr(model, name, getattr(model, name)[..., :2])
    jaxsmo.save(model, path := tmp_path / "model")
    with pytest.raises(ValueError, match=f"{name} does not fit"):
        jaxsmo.load(path)
