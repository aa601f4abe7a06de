"""Cross-validation on the batched engine, with scikit-learn's signatures and results.

The estimator may be a model or a `Pipeline` that ends in one. Any other is left to scikit-learn,
and only then are `n_jobs` and `pre_dispatch` used. `device` and `n_devices`, unless they are left
at their defaults, replace the model's own.
"""

import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn import model_selection
from sklearn.base import is_classifier
from sklearn.utils import indexable

from jaxsmo._util import checks
from jaxsmo._util.arrays import Floats, Indices, row_count
from jaxsmo.estimators.inputs import is_linear_model
from jaxsmo.gram.remote import on_host
from jaxsmo.search.candidates import Candidate, final_step, is_ours, placed
from jaxsmo.search.folds import Fold, make_folds, permuted_folds
from jaxsmo.search.scoring import Routed, Scoring, route
from jaxsmo.search.trials import Trial, Trials

_LOWEST = float(np.finfo(float).min)
# These methods have a column for each class, with this value where a fold has not seen the class.
_ABSENT = {"decision_function": _LOWEST, "predict_log_proba": _LOWEST, "predict_proba": 0.0}


class _Validation:
    """The arguments that the functions have in common, checked and routed."""

    def __init__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        groups: Any,
        cv: Any,
        scoring: Any,
        params: dict[str, Any] | None,
        error_score: Any = "raise",
    ) -> None:
        self.X, self.y, self.groups = indexable(X, on_host(y), groups)
        self.cv = model_selection.check_cv(cv, self.y, classifier=is_classifier(estimator))
        self.scoring = Scoring(estimator, scoring, error_score)
        self._check_is_single()
        self.routed: Routed = route(estimator, self.cv, self.scoring.scorers, self.groups, params)
        self.folds = make_folds(self.cv, self.X, self.y, self.routed.split)

    def _check_is_single(self) -> None:
        if self.scoring.is_multiple:
            raise ValueError("scoring must give one number here. GridSearchCV takes several.")

    def score(
        self, candidates: list[Candidate], folds: Iterable[Fold], count: int, verbose: int
    ) -> Floats:
        """Return the (candidates, folds) test scores."""
        needs_model = self.scoring.needs_model(self.routed)
        trials = Trials(candidates, self.X, self.routed.fit, needs_model, verbose=verbose)
        scores = self.scoring.collect(trials.run(folds, count), self.routed, row_count(self.X))
        self._check_is_single()
        return scores.test["score"]


def _theirs(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that scikit-learn's function takes."""
    return {name: value for name, value in arguments.items() if name not in ("device", "n_devices")}


def _succeeded(trials: Generator[Trial]) -> Iterator[Trial]:
    with closing(trials):
        for trial in trials:
            if trial.error is not None:
                raise trial.error
            yield trial


def cross_val_score(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    error_score: Any = np.nan,
    device: str | None = None,
    n_devices: int = 1,
) -> Floats:
    """Return the (folds,) scores on the held-out rows."""
    estimator = placed(estimator, device, n_devices)
    if not is_ours(estimator):
        return np.asarray(model_selection.cross_val_score(**_theirs(locals())))
    run = _Validation(
        estimator,
        X,
        y,
        groups=groups,
        cv=cv,
        scoring=scoring,
        params=params,
        error_score=error_score,
    )
    return np.asarray(
        run.score([Candidate(0, estimator, {})], run.folds, len(run.folds), verbose)[0]
    )


def _with_all_classes(values: Floats, classes: Indices, count: int, method: str) -> Floats:
    """Give a fold's output a column for each of `count` classes, of which it saw `classes`."""
    if len(classes) == count:
        return values
    warnings.warn(
        f"A training fold has {len(classes)} of the {count} classes. Use a stratified cv.",
        RuntimeWarning,
        stacklevel=3,
    )
    if method == "decision_function" and (len(classes) <= 2 or values.shape[1] != len(classes)):
        raise ValueError(
            f"With {len(classes)} of {count} classes in a training fold, decision_function has no "
            "column for each class. Use a stratified cv."
        )
    full = np.full((len(values), count), _ABSENT[method])
    full[:, classes] = values
    return full


def cross_val_predict(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    method: str = "predict",
    device: str | None = None,
    n_devices: int = 1,
) -> Any:
    """Return for each row the output of `method` from the fit that held that row out."""
    estimator = placed(estimator, device, n_devices)
    if not is_ours(estimator):
        return model_selection.cross_val_predict(**_theirs(locals()))
    if not (method == "predict" or method in _ABSENT) or not hasattr(estimator, method):
        raise ValueError(
            f"method must be one of {['predict', *_ABSENT]} that the estimator has; got {method!r}."
        )
    X, y = indexable(X, on_host(y))
    cv = model_selection.check_cv(cv, y, classifier=is_classifier(estimator))
    routed = route(estimator, cv, {}, groups, params)
    folds = make_folds(cv, X, y, routed.split)
    tested = np.concatenate([fold.test for fold in folds])
    if not np.array_equal(np.sort(tested), np.arange(row_count(X))):
        raise ValueError("cv must hold out every row once: cross_val_predict needs a partition.")
    classes = None
    if method in _ABSENT and is_classifier(estimator) and np.ndim(y) == 1:
        classes = np.unique(y)
    trials = Trials([Candidate(0, estimator, {})], X, routed.fit, False, verbose=verbose)
    outputs = {}
    for trial in _succeeded(trials.run(folds, len(folds))):
        output = getattr(trial.model, method)(trial.parts[0].X)
        if classes is not None:
            seen = np.searchsorted(classes, trial.model.classes_)
            output = _with_all_classes(output, seen, len(classes), method)
        outputs[trial.fold] = output
    return np.concatenate([outputs[number] for number in range(len(folds))])[np.argsort(tested)]


def permutation_test_score(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    cv: Any = None,
    n_permutations: int = 100,
    n_jobs: int | None = None,
    random_state: Any = 0,
    verbose: int = 0,
    scoring: Any = None,
    params: dict[str, Any] | None = None,
    device: str | None = None,
    n_devices: int = 1,
) -> tuple[float, Floats, float]:
    """Return the cross-validated score, the scores with y permuted, and the p-value.

    With `groups`, y is permuted within each group.
    """
    estimator = placed(estimator, device, n_devices)
    if not is_ours(estimator):
        return model_selection.permutation_test_score(**_theirs(locals()))  # type: ignore[no-any-return]
    if not isinstance(n_permutations, Integral) or int(n_permutations) < 1:
        raise ValueError(f"n_permutations must be a positive integer; got {n_permutations!r}.")
    if y is None:
        raise ValueError("y is needed for a permutation test.")
    run = _Validation(estimator, X, y, groups=groups, cv=cv, scoring=scoring, params=params)
    sizes = [len(run.folds)]

    def folds() -> Iterator[Fold]:
        yield from run.folds
        for more in permuted_folds(
            run.cv, run.X, run.y, run.routed.split, run.groups, n_permutations, random_state
        ):
            sizes.append(len(more))
            yield from more

    count = len(run.folds) * (n_permutations + 1)
    (scores,) = run.score([Candidate(0, estimator, {})], folds(), count, verbose)
    means = np.array([part.mean() for part in np.split(scores, np.cumsum(sizes)[:-1])])
    return means[0], means[1:], np.mean(np.append(means[1:] >= means[0], True))


class RegularizationPath(NamedTuple):
    """A model for each value of C."""

    Cs: Floats  # (c,) in the order given
    models: list[Any]  # fitted on all the rows
    n_support: Indices | None  # (c,) support vectors of each; the linear models keep none
    test_scores: Floats | None  # (c, folds), if `cv` was given


def regularization_path(
    estimator: Any,
    X: Any,
    y: Any,
    Cs: Any = (0.01, 0.1, 1.0, 10.0, 100.0),
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    device: str | None = None,
    n_devices: int = 1,
) -> RegularizationPath:
    """Fit a model that has a C for each of `Cs`, each starting from the one below.

    With `cv`, every value is cross-validated as well.

    >>> from jaxsmo import SVC
    >>> X, y = [[0.0], [1.0], [3.0], [4.0]], [0, 0, 1, 1]
    >>> regularization_path(SVC(kernel="linear"), X, y, [0.01, 10]).n_support.tolist()
    [4, 2]
    """
    estimator = placed(estimator, device, n_devices)
    prefix, model = final_step(estimator)
    if not is_ours(estimator) or not hasattr(model, "C"):
        raise ValueError(
            "estimator must be jaxsmo's SVC, SVR, NuSVR, LinearSVC or LinearSVR, or a Pipeline "
            "ending in one."
        )
    if np.ndim(Cs) != 1 or not len(Cs):
        raise ValueError(f"Cs must be a list of positive numbers; got {Cs!r}.")
    Cs = [checks.positive("Each of Cs", C, may_be_infinite=True) for C in np.asarray(Cs).tolist()]
    candidates = [Candidate(number, estimator, {f"{prefix}C": C}) for number, C in enumerate(Cs)]
    rows = np.arange(row_count(X))
    splits = [(rows, rows[:0])] if cv is None else cv
    run = _Validation(estimator, X, y, groups=groups, cv=splits, scoring=scoring, params=params)
    trials = Trials(candidates, run.X, run.routed.fit, True, verbose=verbose)
    whole = _succeeded(trials.run([Fold(run.y, rows, rows[:0])], 1))
    models = [trial.model for trial in sorted(whole, key=lambda trial: trial.candidate)]
    n_support = None
    if not is_linear_model(model):
        n_support = np.array([len(final_step(fitted)[1].support_) for fitted in models])
    scores = None if cv is None else run.score(candidates, run.folds, len(run.folds), verbose)
    return RegularizationPath(np.array(Cs), models, n_support, scores)
