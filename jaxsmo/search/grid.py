"""Grid search on the batched engine."""

import time
import warnings
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.stats import rankdata
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.utils import indexable

from jaxsmo._util.arrays import row_count
from jaxsmo.gram.remote import on_host
from jaxsmo.search.candidates import Candidate, is_ours
from jaxsmo.search.folds import make_folds
from jaxsmo.search.scoring import Routed, Scores, Scoring, is_routing, route
from jaxsmo.search.trials import Trials


def _parameter_column(settings: list[dict[str, Any]], name: str) -> Any:
    """Return each candidate's value of a parameter, masked where it has none."""
    values = {place: params[name] for place, params in enumerate(settings) if name in params}
    is_numeric = all(isinstance(v, int | float | np.number | np.bool_) for v in values.values())
    dtype = np.array(list(values.values())).dtype if is_numeric else object
    column = np.ma.MaskedArray(np.empty(len(settings), dtype), mask=True)
    for place, value in values.items():
        column[place] = value
    return column


def _tabulate(settings: list[dict[str, Any]], scores: Scores) -> dict[str, Any]:
    """Lay the scores out as `cv_results_`."""
    results: dict[str, Any] = {}
    for name in ("fit_time", "score_time"):
        times = getattr(scores, name)
        results |= {f"mean_{name}": times.mean(1), f"std_{name}": times.std(1)}
    for name in dict.fromkeys(name for params in settings for name in params):
        results[f"param_{name}"] = _parameter_column(settings, name)
    results["params"] = settings
    for metric in scores.test:
        for side, tables in (("test", scores.test), ("train", scores.train)):
            if not tables:
                continue
            table, name = tables[metric], f"{side}_{metric}"
            results |= {f"split{fold}_{name}": column for fold, column in enumerate(table.T)}
            with np.errstate(invalid="ignore"):  # `error_score` may be infinite
                means = table.mean(1)
                results |= {f"mean_{name}": means, f"std_{name}": table.std(1)}
            if not np.isfinite(means).all():
                warnings.warn(f"Some of the {side} scores are non-finite: {means}", stacklevel=3)
            if side == "test":
                losses = np.where(np.isnan(means), np.inf, -means)
                results[f"rank_{name}"] = rankdata(losses, method="min").astype(np.int32)
    return results


class GridSearchCV(model_selection.GridSearchCV):  # type: ignore[misc]
    """scikit-learn's `GridSearchCV`, with the fits of jaxsmo's models solved in batches.

    It takes the same arguments and has the same attributes. The estimator may be a model or a
    `Pipeline` that ends in one; any other is left to scikit-learn, and only then is `n_jobs` used.
    `device` and `n_devices`, unless they are left at their defaults, replace the model's own.

    >>> from jaxsmo import SVC
    >>> X, y = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]], [0, 1, 1, 0, 0, 1]
    >>> GridSearchCV(SVC(), {"C": [0.1, 10]}, cv=3).fit(X, y).cv_results_["params"]
    [{'C': 0.1}, {'C': 10}]
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        error_score: Any = np.nan,
        return_train_score: bool = False,
        device: str | None = None,
        n_devices: int = 1,
    ) -> None:
        super().__init__(
            estimator,
            param_grid,
            scoring=scoring,
            n_jobs=n_jobs,
            refit=refit,
            cv=cv,
            verbose=verbose,
            pre_dispatch=pre_dispatch,
            error_score=error_score,
            return_train_score=return_train_score,
        )
        self.device, self.n_devices = device, n_devices

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Score every candidate on every fold, then refit the best on all the rows.

        `groups` goes to the splitter, and the other `params` to the estimator's `fit`.
        `sample_weight` goes to the scorers as well.
        """
        settings = list(model_selection.ParameterGrid(self.param_grid))
        if not settings:
            raise ValueError("param_grid has no candidates.")
        devices = self.device, self.n_devices
        candidates = [Candidate(n, self.estimator, p, devices) for n, p in enumerate(settings)]
        if not any(is_ours(candidate.estimator) for candidate in candidates):
            super().fit(X, y, **params)
            return self
        if not (isinstance(self.refit, bool | np.bool_ | str) or callable(self.refit)):
            raise ValueError(f"refit must be a boolean, a name or a callable; got {self.refit!r}.")
        scoring = Scoring(self.estimator, self.scoring, self.error_score)
        if scoring.is_multiple:
            self._check_refit_metric(scoring.scorers)
        X, y = indexable(X, on_host(y))
        cv = model_selection.check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        routed = self._route(cv, scoring, params)
        folds = make_folds(cv, X, y, routed.split)
        needs_model = scoring.needs_model(routed)
        trials = Trials(
            candidates, X, routed.fit, needs_model, self.return_train_score, self.verbose
        )
        scores = scoring.collect(trials.run(folds, len(folds)), routed, row_count(X))
        if scoring.is_multiple:
            self._check_refit_metric(scores.test)
        results = _tabulate(settings, scores)
        if self.refit or not scoring.is_multiple:
            self._choose(results, self.refit if scoring.is_multiple else "score")
        if self.refit:
            began, best = time.perf_counter(), clone(candidates[self.best_index_].estimator)
            best.fit(X, y, **routed.fit)
            self.best_estimator_, self.refit_time_ = best, time.perf_counter() - began
            self.__dict__.pop("feature_names_in_", None)
            if hasattr(best, "feature_names_in_"):
                self.feature_names_in_ = best.feature_names_in_
        is_lone = self.scoring is None or isinstance(self.scoring, str) or callable(self.scoring)
        self.scorer_ = scoring.scorers["score"] if is_lone else scoring.scorers
        self.cv_results_, self.n_splits_ = results, len(folds)
        self.multimetric_ = scoring.is_multiple
        return self

    def _route(self, cv: Any, scoring: Scoring, params: dict[str, Any]) -> Routed:
        groups = None if is_routing() else params.pop("groups", None)
        routed = route(self.estimator, cv, scoring.scorers, groups, params)
        if is_routing() or params.get("sample_weight") is None:
            return routed
        for name, scorer in scoring.scorers.items():
            if scoring.takes_weights(name):
                routed.score[name]["sample_weight"] = routed.fit["sample_weight"]
            else:
                warnings.warn(
                    f"The scorer {scorer} does not support sample_weight, so its scores are "
                    "unweighted while the fits are weighted.",
                    stacklevel=3,
                )
        return routed

    def _check_refit_metric(self, metrics: dict[str, Any]) -> None:
        if not (self.refit is False or callable(self.refit) or self.refit in metrics):
            raise ValueError(
                f"With several metrics, refit must be one of {list(metrics)}, a callable or False; "
                f"got {self.refit!r}."
            )

    def _choose(self, results: dict[str, Any], metric: Any) -> None:
        if callable(self.refit):
            best = self.refit(results)
            if not isinstance(best, Integral):
                raise TypeError(f"refit must return an integer; got {best!r}.")
            if not 0 <= int(best) < len(results["params"]):
                raise IndexError(f"refit returned {best}, which is not the index of a candidate.")
        else:
            best = results[f"rank_test_{metric}"].argmin()
            self.best_score_ = results[f"mean_test_{metric}"][best]
        self.best_index_, self.best_params_ = best, results["params"][best]
