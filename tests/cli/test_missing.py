"""Tables with gaps, against scikit-learn's own imputer and SVM."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import svm
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsmo
from jaxsmo.files import sources

pytestmark = pytest.mark.filterwarnings("always::UserWarning")


def credit(count=90, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.lognormal(size=(count, 3)).round(3)
    y = np.where(X[:, 0] + rng.normal(size=count) / 3 > X[:, 1], "good", "bad")
    X[:, :2][rng.random((count, 2)) < 0.2] = np.nan
    return pd.DataFrame(X, columns=["income", "debt", "age"]).assign(risk=y)


def write(path, text):
    with open(path, "w", encoding="utf-8") as stream:
        stream.write(text)


def test_one_message_lists_every_column_with_gaps(run, monkeypatch):
    monkeypatch.setattr(sources, "PIECE", 200)
    table = credit()
    table.loc[88, "age"] = table.loc[89, "risk"] = None
    table.to_csv("t.csv", index=False)
    result = run("train t.csv m")
    assert result.status == 1 and result.err.count("\n") == 1
    for number, (name, count) in enumerate(table.isna().sum().items(), 1):
        assert f"{count} in column {number} ('{name}')" in result.err
    assert "--missing median" in result.err and "--missing drop" in result.err


@pytest.mark.parametrize("policy", ["median", "drop"])
@pytest.mark.parametrize("mark", ["", "?", "NA", "NaN", "None", "-"])
def test_the_model_is_scikit_learns(policy, mark, run):
    table, later = credit(), credit(30, 1)
    table.to_csv("t.csv", index=False, na_rep=mark)
    later.to_csv("later.csv", index=False, na_rep=mark)
    result = run(f"train t.csv m --missing {policy} -e 1e-8 --json")
    used = table.dropna() if policy == "drop" else table
    assert result.facts["dropped_rows"] == len(table) - len(used)
    assert (f"left out {len(table) - len(used)} of 90 rows" in result.err) == (policy == "drop")
    truth = make_pipeline(SimpleImputer(strategy="median"), svm.SVC(tol=1e-8))
    scores = truth.fit(used.iloc[:, :3], used.risk).decision_function(later.iloc[:, :3])
    found = run("predict later.csv m --scores --json").facts["scores"]
    np.testing.assert_allclose(found, scores, atol=1e-5)
    np.testing.assert_allclose(jaxsmo.load("m").decision_function(later), scores, atol=1e-5)


@pytest.mark.parametrize("command", ["train t.csv", "search t.csv m"])
def test_each_fold_has_its_own_medians(command, run, monkeypatch):
    table, medians, fit = credit(), [], SimpleImputer.fit
    table.to_csv("t.csv", index=False)
    X, y = table.iloc[:, :3].to_numpy(), table.risk.to_numpy(str)
    folds = list(StratifiedKFold(3, shuffle=True, random_state=0).split(X, y))
    truth = make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), svm.SVC(gamma=0.5))
    accuracy = (cross_val_predict(truth, X, y, cv=folds) == y).mean()

    def spy(self, *arguments):
        medians.append(fit(self, *arguments).statistics_.tolist())
        return self

    monkeypatch.setattr(SimpleImputer, "fit", spy)
    options = "--missing median --scaler standard -v 3 -c 1 -g 0.5 --json"
    assert run(f"{command} {options}").facts["cv_accuracy"] == pytest.approx(accuracy)
    assert medians[-3:] == [np.nanmedian(X[train], axis=0).tolist() for train, _ in folds]


@pytest.mark.parametrize("towns", [3, 60], ids=["dense", "sparse"])
def test_a_gap_in_a_text_column_belongs_to_no_category(towns, run):
    table = credit(180)
    table.insert(1, "town", [None if n % 7 == 3 else f"t{n % towns}" for n in range(180)])
    table.to_csv("t.csv", index=False, na_rep="?")
    assert run("train t.csv m --missing median -e 1e-8").err == ""
    coded = pd.get_dummies(table.drop(columns="risk"), dtype=float)
    coded = coded.fillna(coded.median())
    scores = svm.SVC(tol=1e-8).fit(coded, table.risk).decision_function(coded)
    result = run("predict t.csv m --scores --json")
    np.testing.assert_allclose(result.facts["scores"], scores, atol=1e-5)
    np.testing.assert_allclose(jaxsmo.load("m").decision_function(table), scores, atol=1e-5)
    assert result.err == ""
    assert run("search t.csv m --missing median -c 1,4 -g 0.1 -v 2").status == 0


@pytest.mark.parametrize("labels", [("bad", "good"), ("0", "1"), ("01", "02")])
def test_a_row_without_a_label_is_predicted_but_neither_learnt_nor_scored(labels, run):
    table = credit()
    table["risk"] = table.risk.map(dict(zip(("bad", "good"), labels, strict=True)))
    table.loc[[0, 5, 89], "risk"] = None
    table.to_csv("t.csv", index=False)
    result = run("train t.csv m --missing median --json")
    assert result.facts["training_rows"] == 87 and "3 of 90 rows, which have no label" in result.err
    assert list(map(str, result.facts["classes"])) == list(labels)
    facts = run("predict t.csv m --json").facts
    assert (len(facts["predictions"]), facts["rows_with_labels"]) == (90, 87)
    assert facts["correct"] == (table.risk == list(map(str, facts["predictions"]))).sum()


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("policy", ["median", "drop"])
def test_empty_columns_and_ids_with_gaps_are_left_out(header, policy, run):
    credit().to_csv("plain.csv", index=False, header=header)
    table = credit()
    table.insert(2, "note", None)
    table.insert(0, "id", pd.array([*range(1, 90), None]))
    table.to_csv("t.csv", index=False, header=header)
    assert "has no values, so it is left out" in run(f"train t.csv m --missing {policy}").err
    run(f"train plain.csv plain --missing {policy}")
    assert run("predict t.csv m --scores").out == run("predict plain.csv plain --scores").out != ""


def test_nan_in_arrays(run):
    table = credit()
    X, y = table.iloc[:, :3].to_numpy(np.float32), table.age.to_numpy(copy=True)
    y[4] = np.nan
    np.savez("t.npz", X=X, y=y)
    message = run("train t.npz m -s 3").err
    assert f"{table.debt.isna().sum()} in column 2, 1 in y. Give --missing" in message
    assert run("train t.npz m -s 3 --missing median --json").facts["training_rows"] == 89
    assert jaxsmo.load("m")[0].statistics_ == pytest.approx(np.nanmedian(np.delete(X, 4, 0), 0))
    facts = run("predict t.npz m --json").facts
    assert (facts["rows"], facts["rows_with_labels"]) == (90, 89)


def test_what_cannot_be_filled_or_dropped(run):
    credit().dropna().to_csv("whole.csv", index=False)
    credit().to_csv("t.csv", index=False)
    run("train whole.csv m")
    assert "Train it with --missing median" in run("predict t.csv m").err
    write("all.csv", "a,b,y\n1,,0\n,2,1\n3,,1\n")
    assert "leaves none" in run("train all.csv m --missing drop").err
    write("lost.csv", "a,b,y\n1,2,0\n3,4,1\n3,,2\n")
    assert "and with them every row of '2'" in run("train lost.csv m --missing drop").err
    write("none.csv", "a,b,y\n1,2,\n3,4,\n")
    assert "no row has a label" in run("train none.csv m --missing median").err
    write("typo.csv", "a,b,y\n1,2,0\n3,4o,1\n5,6,1\n")
    assert "'4o' is not a finite number" in run("train typo.csv m --missing median").err
    write("sparse", "0 1:1\n1 2:1\n")
    result = run("train sparse m --missing median")
    assert result.status == 0 and "--missing is ignored" in result.err


@pytest.mark.parametrize("mark", [np.nan, -1])
def test_an_imputer_is_no_scaling_and_has_no_place_in_libsvm(mark, run):
    steps = SimpleImputer(missing_values=mark, strategy="median"), StandardScaler(), jaxsmo.SVC()
    jaxsmo.save(make_pipeline(*steps).fit([[0], [1], [mark], [3]], [0, 0, 1, 1]), "m")
    facts = run("info m --json").facts
    assert (facts["gaps_filled_with"], facts["scaling"]) == ("median", "StandardScaler")
    result = run("export m out --format libsvm --range-file ranges")
    assert result.status == 1 and "LIBSVM fills no gaps" in result.err
    assert not Path("out").exists() and not Path("ranges").exists()


@pytest.mark.parametrize(
    "options",
    [{}, {"strategy": "most_frequent"}, {"strategy": "constant", "fill_value": -1.0}],
)
def test_a_pipeline_with_an_imputer_is_saved(options, tmp_path):
    table = credit()
    X = table.iloc[:, :3]
    model = make_pipeline(SimpleImputer(**options), StandardScaler(), jaxsmo.SVC())
    jaxsmo.save(model.fit(X, table.risk), tmp_path / "m")
    assert (jaxsmo.load(tmp_path / "m").decision_function(X) == model.decision_function(X)).all()
    model.set_params(simpleimputer__add_indicator=True).fit(X, table.risk)
    with pytest.raises(ValueError, match="add_indicator"):
        jaxsmo.save(model, tmp_path / "m")
