import json
import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from experiments.benchmark import cases, race, summary, worker
from experiments.benchmark.__main__ import main
from experiments.benchmark.contestants import PEERS, Contestant, ours
from experiments.benchmark.data import Clusters, Stored
from experiments.benchmark.remote import CutOff, Failed, Remote


def record(peers, **entry):
    entry = {"seconds": 1.0, "first": 2.0, "gap": 9e-4, "is_gap_exact": True, "score": 0.9} | entry
    return {"name": "a", "groups": ["binary"], "baseline": None, "jaxsmo": entry, "peers": peers}


def test_a_whole_run_and_its_table_from_the_file(tmp_path):
    assert main(["quick-fit", "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "benchmark.json").read_text())
    (case,) = results["cases"]
    entry, peer = case["jaxsmo"], case["peers"]["scikit-learn"]
    assert entry["seconds"] == np.median(entry["warm"]) and len(peer["warm"]) == 3
    assert entry["gap"] <= 1e-3 and entry["score"] == peer["score"]
    assert entry["compilations"] > 0 and entry["floor"] > 0 and entry["peak_mb"] > 50
    assert "jax" in results["machine"]["versions"]
    main(["--show", str(tmp_path / "benchmark.json"), "--out", str(tmp_path / "again")])
    for name in ("benchmark.md", "brief.md", "benchmark.png"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / name).read_bytes()


TINY = Clusters(80, 5, test_rows=50)
OPTIONS = {
    "grid": {"grid": {"C": [0.01, 1], "gamma": [0.1]}, "has_scaler": True},
    "permutation": {"n_permutations": 3, "has_scaler": True, "scoring": "roc_auc"},
    "leave one out": {"has_scaler": True},
    "searchlight": {"count": 4, "columns": 3},
}


@pytest.mark.parametrize("name", ["LinearSVC", "LinearSVR"])
@pytest.mark.parametrize("task", ["linear", "linear grid"])
def test_a_linear_task_gives_liblinears_objective(task, name, tmp_path):
    options = {"grid": {"C": [0.001, 0.1]}} if "grid" in task else {}
    case, objectives = cases.Case("tiny", TINY, {"C": 0.01}, name, task, options), []
    for contestant in (ours("cpu"), replace(PEERS["LIBLINEAR dual"], jobs=None)):
        one = worker.Worker()
        one.prepare(case, contestant, tmp_path, 0)
        one.task.run()
        objectives.append(one.score()["objective"])
    assert objectives[0] == pytest.approx(objectives[1], rel=1e-3)


@pytest.mark.parametrize("task", [task for task in worker.TASKS if not task.startswith("linear")])
def test_every_task_gives_scikit_learns_answer(task, tmp_path):
    params = {"kernel": "linear", "C": 0.1} if task == "smo" else {"C": 1.0, "gamma": 0.2}
    case = cases.Case("tiny", TINY, params, task=task, options=OPTIONS.get(task, {}))
    found = []
    for contestant in (ours("cpu"), replace(PEERS["scikit-learn"], jobs=None)):
        one = worker.Worker()
        one.prepare(case, contestant, tmp_path, 0)
        one.task.run()
        found.append(one.score())
        assert one.gap().get("gap", 0) <= cases.TOL
    assert found[0] == pytest.approx(found[1])


class Scripted:
    """Stands for the process of a contestant whose calls take the seconds in `TIMES`."""

    TIMES = {"jaxsmo": 1.0, "intelex": 8.0, "intelex 2 jobs": 13.0, "scikit-learn": 70.0}  # noqa: RUF012

    def __init__(self, deadline, cache=None):
        self.close = lambda: None

    def call(self, limit, method, *arguments):
        if method == "prepare":
            self.seconds = self.TIMES[arguments[1].name]
        if method == "first" and self.seconds > limit:
            raise CutOff(limit)
        answers = {"first": self.seconds, "warm": [self.seconds] * 3, "score": 0.9}
        return {method: answers[method]} if method in answers else {}


def test_a_slow_peer_is_run_once_or_cut_off_and_the_table_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(race, "Remote", Scripted)
    monkeypatch.setattr(Contestant, "can_run", lambda self, *_: self.name != "cuML")
    (row,) = summary.rows([race.Race(tmp_path, patience=20).run(*cases.select(["mnist-ovr"]))])
    assert (row["fastest peer"], row["ratio"]) == ("intelex", "8.00")
    assert row["reference"] == "0.9000 (intelex)"
    assert row["first call"] == row["first, cached"] == "1 s"
    assert row["notes"] == "intelex 2 jobs 13 s, once; scikit-learn cut off at 20 s"


def test_a_real_process_reports_its_error_and_can_be_cut_off(tmp_path):
    (case,) = cases.select(["heart"])
    with closing(Remote(math.inf)) as remote:
        with pytest.raises(Failed, match=r"heart_scale\.npz"):
            remote.call(120, "prepare", case, PEERS["scikit-learn"], tmp_path, 0)
        endless = replace(case, data=Clusters(300_000, 5, distance=0))
        remote.call(120, "prepare", endless, PEERS["scikit-learn"], tmp_path, 0)
        with pytest.raises(CutOff):
            remote.call(0.05, "first")


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ({}, None),
        ({"score": 0.902}, None),
        ({"score": 0.903}, "score differs"),
        ({"gap": 0.0011}, "gap above tol"),
        ({"gap": math.nan}, "gap above tol"),
        ({"stopped": "failed: no"}, "failed: no"),
    ],
)
def test_a_time_counts_only_with_the_right_answer(entry, fault):
    peers = {
        "intelex": {"seconds": 3.0, "score": 0.5},
        "scikit-learn": {"seconds": 9.0, "score": 0.9},
    }
    case = record(peers, **entry)
    assert summary.fault(case) == fault
    assert summary.ratio(case) == (None if fault else 3.0)
    assert ("DOES NOT COUNT" in summary.rows([case])[0]["notes"]) == bool(fault)


def test_an_absent_peer_is_skipped():
    (case,) = cases.select(["a9a"])
    assert not Contestant("absent", "no_such_package.svm").can_run(case, "cpu")
    assert not PEERS["intelex"].can_run(replace(case, model="OneClassSVM"), "cpu")
    assert PEERS["scikit-learn"].can_run(case, "gpu")


def test_the_cases_are_consistent():
    names = [case.name for case in cases.CASES]
    assert len(set(names)) == len(names)
    for case in cases.CASES:
        assert case.task in worker.TASKS and set(case.peers) <= set(PEERS)
        assert case.baseline in (None, *names) and not set(case.groups) & set(names)
    chosen = cases.select(["one-vs-rest", "letter*"])
    assert [case.name for case in chosen[:3]] == ["letter-ovr", "mnist-ovr", "letter"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a8a"], "No case or group is called 'a8a'"),
        (["a9a"], "--data must name"),
        (["a9a", "--data", "absent"], "--data lacks"),
        (["--quick", "--repeats", "0"], "--repeats"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_scaling_is_fitted_to_the_training_rows(tmp_path):
    X, y = np.array([[0, 7], [200, 7], [100, 7], [255, 0]], np.uint8), np.array([3, 4, 4, 3])
    np.savez(tmp_path / "set.npz", X=X, y=y, X_test=X[3:], y_test=y[3:])
    data = Stored("set", "pm1", rows=3, target="largest class").load(tmp_path)
    assert data.X.tolist() == [[-1, 0], [1, 0], [0, 0]] and data.X_test.tolist() == [[1.55, -7]]
    assert data.y.tolist() == [0, 1, 1] and data.y_test.tolist() == [0]


def test_embeddings_are_normalised_in_float32_and_test_rows_can_join_them(tmp_path):
    X, y, sizes = np.array([[3, 4], [0, 2], [1, 1]], np.float16), np.arange(3), np.eye(3) + 5
    np.savez(
        tmp_path / "set.npz",
        X=X[:2],
        y=y[:2],
        sizes=sizes[:2],
        X_test=X[2:],
        y_test=y[2:],
        sizes_test=sizes[2:],
    )
    data = Stored("set", "unit", target="size", includes_test=True).load(tmp_path)
    np.testing.assert_allclose(data.X, [[0.6, 0.8], [0, 1], [0.5**0.5] * 2], rtol=1e-6)
    assert (data.X.astype(np.float32) == data.X).all()
    assert data.y.tolist() == [6, 5, 5] and data.y_test.tolist() == [5]


def test_a_case_can_set_everyones_dtype_and_leave_gamma_to_the_data(tmp_path):
    one = worker.Worker()
    one.prepare(cases.Case("tiny", TINY, {}, dtype="float32"), ours("cpu"), tmp_path, 0)
    one.task.run()
    assert one.task.X.dtype == np.float32 and one.gap()["gap"] <= cases.TOL


def test_the_data_folder_has_every_file(data_folder):
    assert all(path.is_file() for case in cases.CASES for path in case.data.files(data_folder))


def test_compilation_that_overlaps_is_counted_once():
    assert worker.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5
