"""A file to predict is read as its training file was."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxsmo

X = np.random.default_rng(0).normal(size=(40, 3)).round(2)
VERSION_1 = Path(__file__).parents[1] / "files" / "version1"


@pytest.mark.parametrize("options", ["", "--ignore t", "--label t -s 3 --ignore y"])
def test_a_missing_column_is_not_filled_from_a_similar_one(options, run):
    table = pd.DataFrame(X, columns=["t", "T", "p"]).assign(y=X[:, 1] > 0)
    table.to_csv("train", index=False)
    assert run(f"train train model {options}").status == 0
    table.drop(columns="T").to_csv("test", index=False)
    assert "lacks the model's columns 'T'" in run("predict test model").err
    with pytest.raises(ValueError, match="lacks the columns 'T'"):
        jaxsmo.load("model").predict(table.drop(columns="T"))
    table.rename(columns={"p": "P"}).to_csv("test", index=False)
    assert run("predict test model --json").facts == run("predict train model --json").facts


def test_a_feature_is_not_taken_for_an_absent_label(run):
    table = pd.DataFrame(X, columns=["x", "y", "z"])
    table.assign(Y=X[:, 0]).to_csv("train", index=False)
    table.to_csv("test", index=False)
    run("train -s 3 train model")
    assert "r2" not in run("predict test model --json").facts


@pytest.mark.parametrize(
    ("training", "later", "rows"),
    [
        ("1.000,5\t1\t1\n9.000\t2\t9\n", "5.200\t1\n", [[5200, 1]]),
        ("1,5;1;1\n9;2;9\n", "5,200;1\n", [[5.2, 1]]),
        ("1,000.5\t1\t1\n9,000\t2\t9\n", "5,200\t1\n", [[5200, 1]]),
        ("1.5,1,1\n9,2,9\n", "5.200;1\n", [[5.2, 1]]),
        ("1.5,1,1\n9,2,9\n", "5,25;1\n", [[5.25, 1]]),
        ("1,5;1\n9;9\n", "5,25\n2,5\n", [[5.25], [2.5]]),
        ("1.5,1\n9,9\n", "5,25;1\n2,5;1\n", [[5.25], [2.5]]),
        ("1.5,1,1\n9,2,9\n", "0,1,2\n0.5,1.5,1\n", [[0, 1], [0.5, 1.5]]),
        ("1 1:1 2:1\n9 1:9 2:2\n", "5\n0\n", [[0, 0], [0, 0]]),
    ],
)
def test_training_decides_what_a_later_file_leaves_open(training, later, rows, run):
    Path("train").write_text(training)
    Path("test").write_text(later)
    run("train -s 3 -t 0 train model --scale")
    expected = jaxsmo.load("model").predict(rows)
    assert run("predict test model --json").facts["predictions"] == pytest.approx(expected)


def test_a_file_of_another_form_is_not_read_by_guess(run):
    Path("train").write_text("1.5,1,1\n9,2,9\n")
    Path("test").write_text("5,200;1\n")
    run("train -s 3 train model")
    assert "--decimal" in run("predict test model").err


def test_codes_come_back_as_typed(run):
    codes = np.array(["007", "7", "0042"])[np.arange(40) % 3]
    table = pd.DataFrame({"x": np.arange(40) % 3 + X[:, 0] / 10, "y": codes})
    table.to_csv("train", index=False)
    assert run("train train model -w007 2 -w+7 3 -q") == (0, "", "")
    assert jaxsmo.load("model")[-1].class_weight_.tolist() == [1, 2, 3]
    table.replace("7", "7.0").to_csv("test", index=False)
    assert run("predict test model out --json").facts["accuracy"] == 1
    assert Path("out").read_text().split() == codes.tolist()
    table.assign(y=codes.astype(int)).to_csv("numbers", index=False)
    run("train numbers model")
    accuracies = [run(f"predict {f} model --json").facts["accuracy"] for f in ("numbers", "train")]
    assert accuracies[0] == accuracies[1] > 0.9


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("absent", [[], ["id"], ["y"], ["id", "y"]])
def test_a_later_file_may_lack_the_ids(absent, header, run):
    table = pd.DataFrame({"id": range(40), "a": X[:, 0], "b": X[:, 1], "y": X[:, 2]})
    table.to_csv("train", index=False)
    assert "left out" in run("train -s 3 train model").err
    table.drop(columns=absent).to_csv("test", index=False, header=header)
    facts = run("predict test model --json").facts
    assert facts["predictions"] == pytest.approx(jaxsmo.load("model").predict(X[:, :2]))
    assert ("r2" in facts) == ("y" not in absent)


def test_a_class_for_each_row_is_refused(run):
    pd.DataFrame(X).add_prefix("x").assign(who=range(40)).to_csv("train", index=False)
    result = run("train train model")
    assert result.status == 1 and "40 classes in 40 rows" in result.err and "--label" in result.err


def test_a_model_of_version_1_reads_a_table(run):
    model = jaxsmo.load(path := VERSION_1 / "table.model")
    categories = model[0].categories_
    row = [categories[n][0] if n in categories else 1.5 for n in range(model.n_features_in_)]
    pd.DataFrame([row], columns=model.feature_names_in_).to_csv("test", index=False)
    assert run(f"predict test '{path}' --json").facts["predictions"] == list(model.predict([row]))


def test_categories_that_kept_their_single_quotes_are_still_found(run):
    Path("train").write_text("""town,x,y\n"'Old Town'",1.5,a\nBern,1.5,b\n""")
    Path("test").write_text("town,x\n'Old Town',1.5\nBern,1.5\n")
    run("train train model")
    assert run("predict test model -q") == (0, "a\nb\n", "")
