"""Scores and the reports on each class, against scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics, svm
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict, cross_val_score

from jaxsmo.cli import class_tables
from jaxsmo.cli.confusion import Confusion

pytestmark = pytest.mark.filterwarnings("always::UserWarning")

FOLDS = StratifiedKFold(3, shuffle=True, random_state=0)


@pytest.fixture
def rare(run):
    """Write a table in which one row in eight is a fraud."""
    rng = np.random.default_rng(0)
    y = np.where(np.arange(240) % 8, "ok", "fraud")
    X = (rng.normal(size=(240, 2)) + 0.9 * (y == "fraud")[:, None]).round(4)
    pd.DataFrame(X, columns=["a", "b"]).assign(kind=y).to_csv("t.csv", index=False)
    return X, y


def assert_describes(facts, y, predicted, labels, prefix=""):
    precision, recall, _, rows = metrics.precision_recall_fscore_support(
        y, predicted, labels=labels, average=None, zero_division=np.nan
    )
    found = pd.DataFrame(facts[f"{prefix}per_class"])
    assert (found.label.tolist(), found.rows.tolist()) == (labels, rows.tolist())
    np.testing.assert_allclose(found.precision.astype(float), precision)
    np.testing.assert_allclose(found.recall.astype(float), recall)
    matrix = metrics.confusion_matrix(y, predicted, labels=labels)
    assert facts[f"{prefix}confusion_matrix"] == matrix.tolist()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), max_size=40), st.integers(0, 40))
def test_counts_are_scikit_learns_however_the_rows_are_split(pairs, cut):
    y, predicted = np.array([(0, 1), *pairs]).T
    confusion = Confusion(np.array([2, 0, 3, 1]))
    for part in (slice(cut), slice(cut, None)):
        if len(y[part]):
            confusion.add(predicted[part], y[part])
    assert_describes(confusion.facts(), y, predicted, [2, 0, 3, 1])


@pytest.mark.parametrize("count", [30, 1001])
def test_many_classes_fit_on_a_screen(count):
    y = np.arange(count).repeat(3)
    confusion = Confusion(np.arange(count))
    confusion.add(np.where(y == 25, 7, y), y)
    facts = confusion.facts()
    lines = [line.split() for line in class_tables.lines(facts)]
    assert (
        len(lines) < 40 and lines[2] == ["25", "3", "-", "0.0", "%"] and ["25", "7", "3"] in lines
    )
    assert count == 30 or [25, 7, 3] in facts["confusion_entries"]


def test_predict_and_cross_validation_report_each_class(rare, run):
    (X, y), truth = rare, svm.SVC(class_weight="balanced", tol=1e-8)
    facts = run("train t.csv m --balanced -e 1e-8 -v 3 --json").facts
    assert_describes(facts, y, cross_val_predict(truth, X, y, cv=FOLDS), ["fraud", "ok"], "cv_")
    predicted = truth.fit(X, y).predict(X)
    facts = run("predict t.csv m --json").facts
    assert_describes(facts, y, predicted, ["fraud", "ok"])
    assert facts["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(y, predicted)
    )
    result = run("predict t.csv m")
    assert result.out.split() == predicted.tolist()
    last = metrics.confusion_matrix(y, predicted)[1]
    assert result.err.splitlines()[-1].split() == ["ok", *map(str, last)]


@pytest.mark.parametrize("name", ["f1_macro", "roc_auc", "matthews_corrcoef", "f1", "recall"])
@pytest.mark.parametrize("command", ["train t.csv", "search t.csv m --no-scale"])
def test_a_score_is_scikit_learns(command, name, rare, run):
    (X, y), truth = rare, svm.SVC(gamma=0.5, class_weight="balanced", tol=1e-8)
    facts = run(f"{command} --balanced -c 1 -g 0.5 -e 1e-8 -v 3 --scoring {name} --json").facts
    expected = cross_val_score(truth, X, y == "fraud", cv=FOLDS.split(X, y), scoring=name).mean()
    assert facts[f"cv_{name}"] == pytest.approx(expected)
    assert facts.get("positive_class") == ("fraud" if name in ("f1", "recall") else None)


@pytest.mark.parametrize("command", ["train t.csv", "search t.csv m --no-scale"])
def test_scores_of_probabilities_and_of_regressions(command, rare, run):
    X, _ = rare
    facts = run(f"{command} -c 1 -g 0.5 -v 3 --scoring neg_log_loss --json").facts
    assert -0.4 < facts["cv_neg_log_loss"] < -0.25  # Guessing one in eight gives −0.377.
    name, folds = "neg_mean_absolute_error", KFold(3, shuffle=True, random_state=0)
    line = f"{command} -s 3 --label b --ignore kind -c 1 -g 0.5 -p 0.1 -e 1e-8 -v 3"
    truth = cross_val_score(svm.SVR(gamma=0.5, tol=1e-8), X[:, :1], X[:, 1], cv=folds, scoring=name)
    assert run(f"{line} --scoring {name} --json").facts[f"cv_{name}"] == pytest.approx(truth.mean())


def test_a_balanced_search_chooses_by_balanced_accuracy(rare, run):
    X, y = rare
    facts = run("search t.csv m --balanced --no-scale -c 1,64 -g 0.1,16 -e 1e-8 -v 3 --json").facts
    grid = pd.DataFrame(facts["grid"])
    for point in grid.itertuples():
        truth = svm.SVC(C=point.C, gamma=point.gamma, class_weight="balanced", tol=1e-8)
        expected = cross_val_score(truth, X, y, cv=FOLDS, scoring="balanced_accuracy").mean()
        assert point.balanced_accuracy == pytest.approx(expected)
    best = grid.loc[grid.balanced_accuracy.idxmax()]
    assert (facts["C"], facts["gamma"], facts["cv_accuracy"]) == (best.C, best.gamma, best.accuracy)
    assert best.accuracy < grid.accuracy.max()
    assert facts["cv_per_class"][0]["recall"] > 0.5


@pytest.mark.parametrize("line", ["train t.csv m", "train t.csv -v 3", "search t.csv m -g 1"])
def test_training_says_that_a_class_is_never_predicted(line, rare, run):
    assert "never predicts 'fraud'" in run(f"{line} -c 0.01 -q").err
    assert run(f"{line} -c 1 --balanced -q").err == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("m --scoring f1", "Give -v"),
        ("-v 3 --scoring f1-macro", "no such scorer. It has 'f1_macro'"),
        ("-v 3 --scoring r2", "does not suit these labels"),
        ("-v 3 -s linear-svc --scoring neg_log_loss", "needs probabilities"),
        ("-v 3 -s 2 --label kind --scoring f1", "not for one-class"),
    ],
)
def test_a_scorer_that_cannot_work_is_refused(options, message, rare, run):
    result = run(f"train t.csv {options}")
    assert result.status == 1 and message in result.err and result.err.count("\n") == 1
