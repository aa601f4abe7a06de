"""Calls that svm-train and svm-predict accept."""

import os
from pathlib import Path

import numpy as np
import pytest
from sklearn import svm
from sklearn.datasets import dump_svmlight_file

import jaxsmo

X = np.random.default_rng(0).normal(size=(12, 3)).round(2)
Y = np.where(X[:, 0] > 0, 1, 0)


@pytest.fixture(autouse=True)
def rows(run):
    dump_svmlight_file(X, Y, "rows", zero_based=False)


def test_the_model_is_named_after_the_data(run):
    os.renames("rows", "folder/rows")
    assert run("train folder/rows").status == 0
    assert jaxsmo.load("rows.model").classes_.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "same", "warning"),
    [
        ("-w3 2", "", "no row has the label '3'"),
        ("-w1 2 -w+1 3 -w 4", "-w1 6 -w0 4", ""),
        ("-t 1 -d 2.0", "-t 1 -d 2", ""),
        ("-s 3 -b 1", "-s 3", "has no probability"),
        ("-s 2 -b 1", "-s 2", "has no probability"),
        ("-v 13", "-v 12", "each row is a fold"),
    ],
)
def test_an_option_works_as_in_svm_train(options, same, warning, run):
    result, expected = run(f"train {options} rows a --json"), run(f"train {same} rows b --json")
    assert result.facts | {"seconds": 0} == expected.facts | {"seconds": 0}
    assert Path("a").read_bytes() == Path("b").read_bytes()
    assert warning in result.err and bool(warning) == bool(result.err)


def test_a_regression_ignores_the_call_for_probabilities(run):
    run("train -s 3 -b 1 rows model")
    result = run("predict -b 1 rows model")
    assert (result.status, result.out) == (0, run("predict rows model").out)


@pytest.mark.parametrize("options", ["", "-s 1 -b 1 --scale"])
def test_rows_of_one_class_give_a_constant_model(options, run):
    dump_svmlight_file(X, np.full(12, 7), "sevens", zero_based=False)
    assert "predicts nothing else" in run(f"train {options} sevens model").err
    assert run("predict rows model").out.split() == ["7"] * 12


def test_a_precomputed_kernel_may_have_some_rows_in_any_order(run):
    numbered, some = np.c_[np.arange(1, 13), X @ X.T], [9, 2, 11, 0, 5, 4, 7]
    dump_svmlight_file(numbered[some], Y[some], "some")
    dump_svmlight_file(numbered, Y, "all")
    assert run("train -t 4 -e 1e-8 some model").status == 0
    expected = svm.SVC(kernel="linear", tol=1e-8).fit(X[some], Y[some]).decision_function(X)
    scores = run("predict all model --scores --json").facts["scores"]
    np.testing.assert_allclose(scores, expected, atol=1e-5)
