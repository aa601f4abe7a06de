import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from libsvm import svmutil
from scipy import sparse
from sklearn import metrics, svm
from sklearn.datasets import dump_svmlight_file
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import jaxsmo
from jaxsmo.cli import pictures
from jaxsmo.cli.output import cell
from jaxsmo.files import sources

generator = np.random.default_rng(0)
X = generator.normal(size=(60, 3)).round(4)
TARGET = (X[:, 0] + 0.5 * generator.normal(size=60)).round(4)
Y = np.where(TARGET > 0, 1, -1)
TABLE = pd.DataFrame(
    {
        "size": 1000 + 100 * X[:, 0],
        "kind": np.array(["high", "low", "middle"])[np.digitize(TARGET, [-0.5, 0.5])],
        "town": np.where(X[:, 1] > 0, "Oslo", "Bern"),
    }
)
PNG = b"\x89PNG"


@pytest.fixture(autouse=True)
def files(run):
    dump_svmlight_file(X, Y, "classes", zero_based=False)
    dump_svmlight_file(X, TARGET, "targets", zero_based=False)
    TABLE.to_csv("table.csv", index=False)


def numbers(result):
    assert result.status == 0, result.err
    return np.array(result.out.split(), float)


def libsvm_predictions(model, path):
    return svmutil.svm_predict(*svmutil.svm_read_problem(path), model, "-q")[0]


@pytest.mark.parametrize(
    ("letters", "path"),
    [
        ("-s 0 -t 2 -g 0.5 -c 4 -w-1 3 -w+1 0.5 -m 50 -h 0", "classes"),
        ("-s 1 -t 1 -d 2 -g 0 -r 1 -n 0.6", "classes"),
        ("-s 3 -t 3 -g 0.05 -r -1e-1 -p 0.3 -c 2", "targets"),
        ("-s 4 -t 0 -n 0.3 -b 0", "targets"),
    ],
)
def test_svm_trains_letters_keep_their_meanings(letters, path, run):
    assert run(f"train {letters} -e 1e-6 -q {path} model") == (0, "", "")
    theirs = svmutil.svm_train(*svmutil.svm_read_problem(path), f"{letters} -e 1e-6 -q")
    assert len(jaxsmo.load("model").support_) == theirs.get_nr_sv()
    expected = libsvm_predictions(theirs, path)
    np.testing.assert_allclose(numbers(run(f"predict {path} model")), expected, atol=1e-4)
    assert run("export model out --format libsvm").status == 0
    served = libsvm_predictions(svmutil.svm_load_model("out"), path)
    np.testing.assert_allclose(numbers(run(f"predict {path} out")), served, atol=1e-10)


def test_omitted_options_are_the_estimators_defaults(run):
    facts = run("train classes model --json").facts
    expected = jaxsmo.SVC().fit(X, Y)
    assert jaxsmo.load("model").get_params() == expected.get_params()
    assert facts["support_vectors"] == len(expected.support_)
    assert facts["objective"] == pytest.approx(expected.objective_[0])
    assert facts["kkt_gap"] <= 1e-3 and facts["device"] and facts["seconds"] > 0
    assert run("info model --json").facts.items() >= {"type": "c-svc", "classes": [-1, 1]}.items()


def test_long_options_reach_the_estimator(run):
    line = "--multi-class ovr --solver pairwise --selection platt --device cpu --seed 3 --balanced"
    assert run(f"train table.csv {line} model --label kind --scale --n-devices 1").status == 0
    expected = {"multi_class": "ovr", "solver": "pairwise", "selection": "platt", "device": "cpu"}
    expected |= {"random_state": 3, "class_weight": "balanced", "n_devices": 1}
    assert jaxsmo.load("model")[-1].get_params().items() >= expected.items()


def test_progress_is_shown_on_a_terminal_only(run, monkeypatch):
    assert run("train classes model").err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "gap=" in run("train classes model").err
    assert not jaxsmo.load("model").verbose


@pytest.mark.filterwarnings("default::sklearn.exceptions.ConvergenceWarning")
def test_an_unfinished_fit_resumes_from_its_checkpoint(run):
    line = "train classes model --checkpoint progress --checkpoint-interval 0 --json"
    assert not run(f"{line} --max-iter 20").facts["converged"]
    assert os.path.exists("progress") and jaxsmo.load("model").checkpoint is None
    assert run(line).facts["converged"] and not os.path.exists("progress")
    assert jaxsmo.load("model").n_iter_ < jaxsmo.SVC().fit(X, Y).n_iter_


def test_one_class(run):
    pd.DataFrame(X).to_csv("rows", index=False, header=False)
    assert run("train -s 2 rows model --label 3 --json").facts["columns"] == 2
    assert run("train --type one-class -n 0.2 -e 1e-6 rows model --no-label").err == ""
    facts = run("predict rows model --scores --json").facts
    expected = svm.OneClassSVM(nu=0.2, tol=1e-6).fit(X).decision_function(X)
    np.testing.assert_allclose(facts["scores"], expected, atol=1e-4)
    assert facts["outliers"] == facts["predictions"].count(-1) <= 12


def test_scaling_and_coding_are_inside_the_model(run):
    assert "Oslo" not in run("train table.csv model --label kind --scale -e 1e-6").out
    coded = np.c_[TABLE["size"], TABLE.town == "Bern", TABLE.town == "Oslo"]
    reference = make_pipeline(MinMaxScaler((-1, 1)), svm.SVC(tol=1e-6)).fit(coded, TABLE.kind)
    expected = reference.predict(coded).tolist()
    model = jaxsmo.load("model")
    assert model.predict(TABLE).tolist() == expected
    assert model.predict(TABLE[["size", "town"]].to_numpy().tolist()).tolist() == expected
    accuracy = reference.score(coded, TABLE.kind)
    for table, header in [
        (TABLE.iloc[:, ::-1].assign(extra="x").rename(columns=str.upper), True),
        (TABLE, False),
        (TABLE.drop(columns="kind"), True),
        (TABLE.drop(columns="kind"), False),
        (TABLE.assign(kind=""), True),
    ]:
        table.to_csv("test", index=False, header=header, sep=";", decimal=",")
        facts = run("predict test model out --json").facts
        assert Path("out").read_text().splitlines() == expected
        has_labels = "high" in table.to_numpy()
        assert facts.get("accuracy") == (pytest.approx(accuracy) if has_labels else None)
    Path("test").write_text("900,Oslo\n")
    assert run("predict test model").out.split() == model.predict([[900, "Oslo"]]).tolist()


def test_sparse_rows_stay_sparse_when_scaled(run):
    rows = sparse.random_array((60, 40), density=0.1, format="csr", rng=0) * 500
    dump_svmlight_file(rows.toarray(), Y, "sparse")
    assert run("train sparse model --scale").status == 0
    model = jaxsmo.load("model")
    assert sparse.issparse(model[-1].support_vectors_)
    assert abs(model[-1].support_vectors_).max() == 1
    np.testing.assert_array_equal(numbers(run("predict sparse model")), model.predict(rows))


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize(
    "text", ["0 1:1 2:-1\n0\n", "0 2:1 9:0.5\n0 2000000000:1\n", "0 0:2 1:1\n"]
)
def test_a_test_file_of_any_width_works_as_in_libsvm(base, text, run):
    dump_svmlight_file(X, TARGET, "rows", zero_based=not base)
    Path("test").write_text(text)
    assert run("train -s 3 rows model").status == run("export model out").status == 0
    expected = libsvm_predictions(svmutil.svm_load_model("out"), "test")
    np.testing.assert_allclose(numbers(run("predict test model")), expected, atol=1e-12)


def test_a_precomputed_kernel(run):
    dump_svmlight_file(np.c_[np.arange(1, 61), X @ X.T], Y, "gram")
    assert run("train -t 4 gram model").status == 0
    expected = svm.SVC(kernel="linear").fit(X, Y).predict(X)
    np.testing.assert_array_equal(numbers(run("predict gram model")), expected)


def test_a_model_from_python_predicts_every_format(run):
    model = make_pipeline(StandardScaler(), jaxsmo.SVC()).fit(X, Y > 0)
    jaxsmo.save(model, "model")
    np.savez("arrays.npz", X=X, y=Y > 0)
    dump_svmlight_file(X, Y > 0, "zero")
    pd.DataFrame(X, columns=list("abc")).assign(y=Y > 0).to_csv("flags", index=False)
    for source in ("arrays.npz", "zero --index-base 0", "flags"):
        facts = run(f"predict {source} model --json").facts
        assert facts["predictions"] == model.predict(X).tolist()
        assert facts["accuracy"] == model.score(X, Y > 0)
    assert "--index-base 0" in run("predict zero model").err


def test_scores_and_probabilities_are_columns(run):
    run("train -b 1 table.csv model --label kind --scale")
    assert "accuracy" in run("predict table.csv model out --scores -b 1").out
    model, written = jaxsmo.load("model"), pd.read_csv("out")
    assert written.columns[[0, 1, 6]].tolist() == ["label", "score high", "probability middle"]
    np.testing.assert_allclose(written.iloc[:, 1:4], model.decision_function(TABLE))
    np.testing.assert_allclose(written.iloc[:, 4:], model.predict_proba(TABLE))


def test_errors_add_up_over_pieces(run, monkeypatch):
    run("train -s 3 targets model")
    monkeypatch.setattr(sources, "PIECE", 500)
    facts = run("predict targets model --json").facts
    predicted = jaxsmo.load("model").predict(X)
    np.testing.assert_allclose(facts["predictions"], predicted)
    assert facts["r2"] == pytest.approx(metrics.r2_score(TARGET, predicted))
    assert facts["mean_squared_error"] == pytest.approx(np.mean((TARGET - predicted) ** 2))
    Path("out").write_text("old")
    Path("late").write_text(Path("targets").read_text() + "1 1:x\n")
    assert "line 61" in run("predict late model out").err
    assert Path("out").read_text() == "old"


def test_labels_are_plain_and_never_formulas(run):
    run("train classes model")
    assert set(run("predict classes model").out.split()) == {"-1", "1"}
    TABLE.assign(town=np.where(Y > 0, "=SUM(A1,B1)", "@x")).to_csv("risky", index=False)
    run("train risky model --scale")
    assert set(run("predict risky model").out.split()) == {'"\'=SUM(A1,B1)"', "'@x"}
    assert [cell(label) for label in ("-1", "+", "-A1", "<=50K")] == ["-1", "+", "'-A1", "<=50K"]


FOLDS = StratifiedKFold(3, shuffle=True, random_state=0)


def test_cross_validation_needs_no_model(run):
    before = os.listdir()
    reference = make_pipeline(MinMaxScaler((-1, 1)), svm.SVC())
    expected = np.mean(cross_val_predict(reference, X, Y, cv=FOLDS) == Y)
    assert run("train -v 3 --scale classes --json").facts["cv_accuracy"] == expected
    assert "cv mean squared error" in run("train -q -s 3 -v 3 targets").out
    assert os.listdir() == before


def test_search_saves_the_best_point(run):
    facts = run("search classes model -v 3 -c 0.01,2^1 -g 0.5,64 --plot map.png --json").facts
    scaler = MinMaxScaler((-1, 1))
    scaled = scaler.fit_transform(X)
    for point in facts["grid"]:
        reference = make_pipeline(scaler, svm.SVC(C=point["C"], gamma=point["gamma"]))
        assert point["accuracy"] == pytest.approx(cross_val_score(reference, X, Y, cv=FOLDS).mean())
    assert (len(facts["grid"]), facts["C"], facts["gamma"]) == (4, 2, 0.5)
    expected = svm.SVC(C=2, gamma=0.5).fit(scaled, Y).predict(scaled)
    np.testing.assert_array_equal(jaxsmo.load("model").predict(X), expected)
    assert Path("map.png").read_bytes().startswith(PNG)


def test_search_scales_within_each_fold(run):
    rows = np.r_[[[300.0, 0, 0]], X[1:]]
    dump_svmlight_file(rows, TARGET, "outlier", zero_based=False)
    facts = run("search -s 3 -v 3 -c 1 -g 1 -p 0.1 -e 1e-6 outlier model --json").facts
    scaler, model = MinMaxScaler((-1, 1)), svm.SVR(gamma=1, tol=1e-6)
    folds = KFold(3, shuffle=True, random_state=0)
    honest = cross_val_score(make_pipeline(scaler, model), rows, TARGET, cv=folds).mean()
    leaked = cross_val_score(model, scaler.fit_transform(rows), TARGET, cv=folds).mean()
    assert facts["cv_r2"] == pytest.approx(honest, abs=1e-4) != leaked


def test_search_does_not_depend_on_the_targets_units(run):
    dump_svmlight_file(X, TARGET * 2**14, "large", zero_based=False)
    small, large = (run(f"search -s 3 -v 2 {f} model --json").facts for f in ("targets", "large"))
    assert large["cv_r2"] == pytest.approx(small["cv_r2"], abs=0.01)
    assert small["cv_r2"] > 0.5


def test_search_on_svmguide1(run, data_folder):
    path = shlex.quote(str(data_folder / "files" / "svmguide1"))
    assert run(f"search {path} model").status == 0
    assert run(f"predict {path}.t model out --json").facts["accuracy"] >= 0.965


def test_a_scaled_model_is_exported_with_its_ranges(run):
    run("train -s 3 targets model --scaler standard")
    assert "--range-file" in run("export model out").err
    assert not os.path.exists("out")
    assert run("export model out --range-file ranges").status == 0
    _, low, high = np.loadtxt("ranges", skiprows=2).T
    dump_svmlight_file(-1 + 2 * (X - low) / (high - low), TARGET, "scaled", zero_based=False)
    served = libsvm_predictions(svmutil.svm_load_model("out"), "scaled")
    np.testing.assert_allclose(jaxsmo.load("model").predict(X), served, atol=1e-10)


@pytest.mark.parametrize(
    ("options", "path"),
    [("--label kind --scale", "table.csv"), ("-s 3", "targets"), ("-s 2", "classes")],
)
def test_plot(options, path, run):
    run(f"train {options} {path} model")
    assert run(f"plot {path} model picture") == (0, "", "")
    assert Path("picture").read_bytes().startswith(PNG)


def test_paths_are_used_as_typed(run):
    os.makedirs("~/http:")
    os.rename("table.csv", "~/http:/a [1].gz")
    assert run("train -q -- '~/http:/a [1].gz' -model").status == 0
    assert run("predict -q -- '~/http:/a [1].gz' -model ~/out.gz").status == 0
    assert set(Path("~/out.gz").read_text().split()) <= {"Oslo", "Bern"}


MISTAKES = {
    "train absent new": "absent: No such file",
    "train . new": "Is a directory",
    "train classes classes": "given twice",
    "train classes targets": "not a model.*--force",
    "train classes absent/new": "folder does not exist",
    "train model new": "DATA comes before MODEL",
    "train targets new": "not classes.*epsilon-svr",
    "train classes new -c 0": "'C' parameter",
    "train classes new -c x": "invalid float value",
    "train classes new -t 9": "expected 0 or linear",
    "train classes new -s 1 -n 1": "infeasible",
    "train classes new --label 1": "--label is for tables",
    "train classes new --device tpu": "JAX finds none",
    "train classes new -t 4": "square",
    "train table.csv new -s 2": "--no-label.*--label",
    "train table.csv new --keep town": "column 3 is the label",
    "train table.csv new --label colour": "no such column.*'size'",
    "train table.csv new -s 3": "line 2, column 3.*--label",
    "train table.csv new --no-label": "has no labels",
    "train table.csv new --encoding klingon": "not a known encoding",
    "search classes new -s 2": "needs labels",
    "search classes new --plot map.txt": "ends in one of png",
    "predict classes classes": "not a model file",
    "predict classes model classes": "given twice",
    "predict classes model -b 1": "no probabilities",
    "predict table.csv model": "line 2, column 2",
    "export model targets": "--force",
    "export model new --range-file ranges": "does not scale",
    "bake": "invalid choice",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_one_line_and_changes_no_file(line, run):
    run("train classes model")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = run(line)
    assert result.status in (1, 2) and not result.out
    matcher = pytest.LineMatcher(result.err.splitlines())
    matcher.re_match_lines([f"jaxsmo: error: .*{MISTAKES[line]}"])
    assert len(matcher.lines) == 1
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_demo_replaces_only_its_own_picture(run, monkeypatch):
    Path("jaxsmo-demo.png").write_bytes(b"the user's")
    for _ in range(2):
        facts = run("demo --json").facts
        assert facts["picture"] == "jaxsmo-demo-2.png"
    assert facts["test_accuracy"] > 0.98 and facts["kkt_gap"] <= 1e-3
    assert Path("jaxsmo-demo.png").read_bytes() == b"the user's"
    assert Path("jaxsmo-demo-2.png").read_bytes().startswith(PNG)
    monkeypatch.setattr(pictures, "has_matplotlib", lambda: False)
    assert "picture" not in run("demo --json").facts
