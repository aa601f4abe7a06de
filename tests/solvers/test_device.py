"""`solver="device"` through the estimators and searches. Most tests share a few programs."""

import inspect
import itertools
import time

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import model_selection, svm
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import ConvergenceWarning

import jaxsmo
from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsmo.engines.device import target
from jaxsmo.engines.device.sparse import Sparse
from jaxsmo.engines.device.stretches import Run
from jaxsmo.engines.device.values import Computed, Stored
from jaxsmo.solvers import block, on_device
from jaxsmo.solvers.ill_conditioned.progress import Progress
from tests.spies import compilations, spy
from tests.truth import kernel_matrix, true_gap

_r = np.random.default_rng(0)
X = _r.normal(size=(1500, 3))
signal = X[:, 0] * X[:, 1] + 0.3 * _r.normal(size=len(X))
y, classes = signal > 0, np.digitize(signal, [-0.2, 0.8])
BASE = SVC(gamma=0.5, solver="device")


def svc(**changes):
    return clone(BASE).set_params(**changes)


@pytest.fixture(autouse=True)
def small_working_sets(monkeypatch):
    """Give X more rows than a working set or a tile has, however the CPU is tuned."""
    tuning = target.CPU._replace(whole=1024, working_sets=((0, 256),), tile_height=1024)
    monkeypatch.setattr(target, "CPU", tuning)


@pytest.fixture
def runs(monkeypatch):
    """The engine's runs, none of whose problems may be left to the block driver."""
    handed_over = spy(monkeypatch, block, "solve")
    yield spy(monkeypatch, Run, "__init__")
    assert not handed_over


@pytest.fixture
def round_by_round(monkeypatch):
    """The stretches, each of which is one round."""
    monkeypatch.setattr(on_device, "_FIRST_ROUNDS", 1)
    monkeypatch.setattr(on_device, "_MOST_ROUNDS", 1)
    return spy(monkeypatch, Run, "advance")


def values_of(run):
    return run.arguments[3].fast


def sizes_of(runs):
    return [len(run.arguments[4]) for run in runs]


def assert_optimal(model, X, y, weight=None):
    """Fit, and compare with a float64 KKT check and with LIBSVM."""
    model.fit(X, y, sample_weight=weight)
    assert model.converged_ and true_gap(model, X, y, weight) <= model.tol
    Theirs, params = getattr(svm, type(model).__name__), model.get_params()
    shared = inspect.signature(Theirs).parameters.keys() - {"cache_size", "probability"}
    theirs = Theirs(**{name: params[name] for name in shared}).set_params(tol=1e-5)
    method = "predict" if is_regressor(model) else "decision_function"
    expected = getattr(theirs.fit(X, y, sample_weight=weight), method)(X[:200])
    assert_allclose(getattr(model, method)(X[:200]), expected, atol=0.01)


@pytest.mark.parametrize("Model", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
def test_the_five_formulations(runs, Model):
    model = Model(gamma=0.5, solver="device")
    assert_optimal(model, X, y if is_classifier(model) else signal, 1.0 + np.arange(len(X)) % 3)
    assert [type(values_of(run)) for run in runs] == [Computed]


@pytest.mark.parametrize(("kernel", "kind"), [("rbf", Stored), ("linear", Sparse)])
def test_sparse_rows(runs, kernel, kind):
    rows = sparse.random_array((380, 800), density=0.02, format="csr", rng=0)
    assert_optimal(svc(kernel=kernel), rows, rows @ np.cos(np.arange(800)) > 0)
    assert isinstance(values_of(runs[0]), kind)


def test_a_precomputed_kernel(runs):
    assert_optimal(svc(kernel="precomputed"), kernel_matrix(BASE, X, X), y)
    assert isinstance(values_of(runs[0]), Stored)


def test_dear_values_are_stored_if_they_fit_the_cache(runs):
    wide = np.hstack([X, 0.05 * np.random.default_rng(1).normal(size=(len(X), 450))])[:512]
    for megabytes in (1, 0.99):
        assert_optimal(svc(cache_size=megabytes), wide, y[:512])
    stored, recomputed = map(values_of, runs)
    assert stored.matrix.nbytes == 1 << 20 and isinstance(recomputed, Computed)


def test_a_kernel_that_the_engine_cannot_have_goes_to_the_host_drivers(monkeypatch):
    runs, K = spy(monkeypatch, Run, "__init__"), kernel_matrix(BASE, X[:300], X[:300])
    assert_optimal(svc(kernel="precomputed", cache_size=0.1), K, y[:300])
    assert_optimal(svc(kernel=lambda A, B: kernel_matrix(BASE, A, B)), X[:300], y[:300])
    assert not runs


@pytest.mark.parametrize("shrinking", [True, False])
def test_rows_are_left_out_only_with_shrinking(monkeypatch, round_by_round, shrinking):
    advance, active = Run.advance, []
    monkeypatch.setattr(
        Run, "advance", lambda *call: (advance(*call), active.append(call[0]._state.is_active))[0]
    )
    assert_optimal(svc(shrinking=shrinking), X, y)
    fewest = min(np.count_nonzero(np.asarray(mask)[0, : len(X)]) for mask in active)
    assert fewest < len(X) / 2 if shrinking else fewest == len(X)


def test_classes_go_in_one_batch(runs):
    assert_optimal(svc(decision_function_shape="ovo"), X, classes)
    model = svc(multi_class="ovr").fit(X, classes)
    assert model.converged_ and true_gap(model, X, classes) <= model.tol
    assert sizes_of(runs) == [3, 3]


def test_folds_and_grids_go_in_one_batch(runs):
    theirs, cv = svm.SVC(gamma=0.5), model_selection.ShuffleSplit(2, random_state=0)
    expected = model_selection.cross_val_score(theirs, X, y, cv=4, scoring="roc_auc")
    assert_allclose(jaxsmo.cross_val_score(BASE, X, y, cv=4, scoring="roc_auc"), expected, 1e-3)
    options = {"param_grid": {"C": [0.3, 3]}, "cv": cv, "scoring": "roc_auc", "refit": False}
    ours = jaxsmo.GridSearchCV(BASE, **options).fit(X, y).cv_results_
    expected = model_selection.GridSearchCV(theirs, **options).fit(X, y).cv_results_
    assert_allclose(ours["mean_test_score"], expected["mean_test_score"], 1e-3)
    assert sizes_of(runs) == [4, 4]


def test_a_finished_problem_costs_no_more_rounds(round_by_round):
    def rounds(*are_hard):
        round_by_round.clear()
        labels = np.column_stack(
            [y if is_hard else X[:, 0] == X[:, 0].max() for is_hard in are_hard]
        )
        assert svc(C=100).fit(X, labels.squeeze()).converged_
        return len(round_by_round)

    hard, easy = rounds(True), rounds(False)
    # A CPU takes one problem in a round, so four that all lasted as long would take `4 * hard`.
    assert rounds(True, False, False, False) <= hard + 3 * easy < 4 * hard


def test_no_result_depends_on_where_stretches_end(request):
    whole = svc(multi_class="ovr").fit(X, classes)
    stretches = request.getfixturevalue("round_by_round")
    cut = svc(multi_class="ovr").fit(X, classes)
    assert len(stretches) > 10
    for name in ("dual_coef_", "intercept_", "n_iter_", "kkt_gap_"):
        assert_array_equal(getattr(cut, name), getattr(whole, name))


def test_stretches_grow_only_once_their_rounds_have_been_timed(monkeypatch):
    stretches = spy(monkeypatch, Run, "advance")
    monkeypatch.setattr(on_device, "_STRETCH_SECONDS", 1e9)
    svc(C=10).fit(X, y)
    first, second, third, *_ = (call.arguments[1] for call in stretches)
    assert first == second < third


def test_max_iter_ends_each_problem_with_a_true_gap(runs):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = svc(max_iter=150, multi_class="ovr").fit(X, classes)
    assert model.n_iter_.tolist() == [150] * 3 and not model.converged_
    assert model.kkt_gap_ == pytest.approx(true_gap(model, X, classes), rel=1e-6)


def test_max_time_ends_the_fit_at_the_next_stretch(monkeypatch, runs, round_by_round):
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now + len(round_by_round))
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = svc(max_time=3.5, multi_class="ovr").fit(X, classes)
    assert len(round_by_round) == 5 and model.n_iter_.any()
    assert model.kkt_gap_ == pytest.approx(true_gap(model, X, classes), rel=1e-6)


def test_progress_is_shown_between_stretches(monkeypatch, round_by_round):
    updates = spy(monkeypatch, jaxsmo.estimators.progress.tqdm, "update")
    svc(verbose=True).fit(X, classes)
    finished = [call.arguments[1] for call in updates]
    assert len(finished) == len(round_by_round) and sum(finished) == 3


def test_an_interrupted_fit_resumes_from_its_checkpoint(monkeypatch, round_by_round, tmp_path):
    whole, path, advance = svc(C=10).fit(X, y), tmp_path / "fit", Run.advance
    model, numbers = svc(C=10, checkpoint=path, checkpoint_interval=0), itertools.count()
    last = len(round_by_round) - 3

    def interrupted(*arguments):
        number = next(numbers)
        assert path.exists() == (number > 0)
        if number == last:
            raise KeyboardInterrupt
        return advance(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "advance", interrupted)
        model.fit(X, y)
    assert not hasattr(model, "support_")
    assert model.fit(X, y).converged_ and model.n_iter_ < whole.n_iter_ / 2
    assert model.objective_ == pytest.approx(whole.objective_, rel=1e-6) and not path.exists()


def test_an_ill_conditioned_problem_gets_the_block_drivers_remedies(monkeypatch):
    ends, restarts = spy(monkeypatch, on_device, "solve"), spy(monkeypatch, Progress, "restart")
    model = svc(C=1e7, gamma=0.002).fit(X, y)
    assert ends[0].result[0].status == jaxsmo.Status.RUNNING and restarts
    assert model.converged_ and true_gap(model, X, y) <= model.tol


def test_a_problem_without_a_solution_is_refused():
    with pytest.raises(ValueError, match="C=inf asks for a hard margin"):
        svc(C=np.inf).fit(np.vstack([X[:700], X[:700]]), np.r_[y[:700], ~y[:700]])


def test_new_data_within_a_bucket_compiles_nothing():
    svc().fit(X, y), svc().fit(X, classes)
    with compilations() as names:
        svc(C=3, gamma=0.1, tol=1e-4).fit(np.hstack([X, X])[:1100], y[:1100])
        svc().fit(X[:1400], np.column_stack([y, ~y, y, classes == 1])[:1400])
        assert not names
        jax.jit(lambda: 1)()
        assert names
