"""Scores trials with scikit-learn's scorers, and routes the caller's parameters."""

import inspect
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Generator, Hashable, Iterable
from contextlib import closing
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import ClassifierMixin
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring, get_scorer
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)

from jaxsmo._util.arrays import Floats
from jaxsmo.estimators.predictor import Scored
from jaxsmo.gram.remote import on_host
from jaxsmo.search.folds import take_params
from jaxsmo.search.metrics import by_formula
from jaxsmo.search.trials import Part, Trial

# What `make_scorer` returns. Such a scorer only asks its estimator for predictions.
_MetricScorer = type(get_scorer("accuracy"))
# Scorers, by the start of their names, that depend only on the confusion matrix.
_COUNTING = ("balanced_accuracy", "f1", "jaccard", "matthews_corrcoef", "precision", "recall")
# Only a few rows are likely to give the same confusion matrix twice.
_FEW_ROWS = 256


def is_routing() -> bool:
    return bool(get_config()["enable_metadata_routing"])


class Routed(NamedTuple):
    """The caller's parameters, by where they go."""

    fit: dict[str, Any]
    split: dict[str, Any]
    score: dict[str, dict[str, Any]]  # for each scorer


def route(
    estimator: Any, cv: Any, scorers: dict[str, Any], groups: Any, params: dict[str, Any] | None
) -> Routed:
    """Send all `params` to `fit`, or with metadata routing on, to whoever requested them."""
    # Scorers, which get the weights too, cannot read them on an accelerator.
    params = {k: on_host(v) if k == "sample_weight" else v for k, v in (params or {}).items()}
    if not is_routing():
        return Routed(params, {"groups": groups}, {name: {} for name in scorers})
    if groups is not None:
        raise ValueError("With metadata routing on, pass groups in params: {'groups': groups}.")
    targets = {"estimator": (estimator, "fit"), "splitter": (cv, "split")}
    targets |= {f"scorer_{name}": (scorer, "score") for name, scorer in scorers.items()}
    router = MetadataRouter(owner="cross-validation")
    for name, (target, method) in targets.items():
        router.add(
            **{name: target}, method_mapping=MethodMapping().add(caller="fit", callee=method)
        )
    routed = process_routing(router, "fit", **params)
    fit, split, *score = (dict(routed[name][method]) for name, (_, method) in targets.items())
    return Routed(fit, split, dict(zip(scorers, score, strict=True)))


class Scores(NamedTuple):
    """Results as (candidates, folds) arrays. Scores are by the name of their metric."""

    test: dict[str, Floats]
    train: dict[str, Floats]
    fit_time: Floats
    score_time: Floats


class _Record(NamedTuple):
    candidate: int
    fold: int
    seconds: tuple[float, float]  # to fit, and to score the test rows
    scores: list[dict[str, float]]  # for each of the trial's parts
    error: str  # empty if the fit succeeded


class Scoring:
    """scikit-learn's `scoring` and `error_score` arguments. A lone metric is named "score"."""

    def __init__(self, estimator: Any, scoring: Any, error_score: Any) -> None:
        if not isinstance(error_score, Real) and error_score != "raise":
            raise ValueError(f"error_score must be 'raise' or a number; got {error_score!r}.")
        check_scoring(estimator, scoring)
        self.estimator, self.error_score = estimator, error_score
        self.is_multiple = isinstance(scoring, list | tuple | set | dict)
        self._given: dict[str, Any] = {"score": scoring}
        if self.is_multiple:
            self._given = scoring if isinstance(scoring, dict) else {name: name for name in scoring}
        self.scorers = {name: check_scoring(estimator, s) for name, s in self._given.items()}
        self._known: dict[Hashable, float] = {}

    def needs_model(self, routed: Routed) -> bool:
        """Whether a scorer may ask the estimator for more than its predictions."""
        return any(
            # A pipeline's own `score` routes parameters through its steps.
            bool(routed.score[name] and is_routing())
            if self._given[name] is None
            else type(scorer) is not _MetricScorer
            for name, scorer in self.scorers.items()
        )

    def takes_weights(self, name: str) -> bool:
        scorer = self.scorers[name]
        if isinstance(scorer, _MetricScorer):
            return "sample_weight" in get_routing_for_object(scorer).score.requests
        function = self.estimator.score if self._given[name] is None else scorer
        return "sample_weight" in inspect.signature(function).parameters

    def _statistic(self, name: str, model: Any, part: Part) -> Hashable:
        """Return something that determines an unweighted score, or `None`.

        A scorer's checks cost more than a small fit, so it is called once for each such value.
        """
        given = self._given[name]
        if not isinstance(part.X, Scored) or not isinstance(model, ClassifierMixin):
            return None
        if part.y.ndim != 1 or not isinstance(given, str):
            return None
        if given.startswith(_COUNTING) and len(part.y) <= _FEW_ROWS:
            pairs = zip(part.y.tolist(), model.predict(part.X).tolist(), strict=True)
            return name, len(model.classes_), frozenset(Counter(pairs).items())
        return None

    def _score(self, name: str, model: Any, part: Part, params: dict[str, Any]) -> dict[str, Any]:
        given, is_scored = self._given[name], isinstance(part.X, Scored)
        try:
            is_plain = is_scored and not (params or callable(given) or part.y is None)
            if is_plain and (found := by_formula(given, model, part.X, part.y)) is not None:
                return {name: found}
            key = None if params else self._statistic(name, model, part)
            if key in self._known:
                return {name: self._known[key]}
            data = (part.X,) if part.y is None else (part.X, part.y)
            with config_context(skip_parameter_validation=is_scored or None):
                score = self.scorers[name](model, *data, **params)
        except Exception:
            if self.error_score == "raise":
                raise
            warnings.warn(
                f"Scoring failed, so this fold gets error_score={self.error_score}.\n"
                + traceback.format_exc(),
                stacklevel=2,
            )
            return {name: self.error_score}
        if isinstance(score, dict) and list(self.scorers) == ["score"]:
            self.is_multiple = True
            return {metric: _number(value) for metric, value in score.items()}
        if key is not None:
            self._known[key] = score
        return {name: _number(score)}

    def _record(self, trial: Trial, routed: Routed, count: int) -> _Record:
        if trial.error is not None and self.error_score == "raise":
            raise trial.error
        error = "".join(traceback.format_exception_only(trial.error)) if trial.error else ""
        began, seconds, scores = time.perf_counter(), 0.0, []
        for part in trial.parts:
            found: dict[str, float] = {}
            for name, params in routed.score.items():
                params = params and take_params(params, part.rows, count)
                found |= self._score(name, trial.model, part, params)
            scores.append(found)
            seconds = seconds or time.perf_counter() - began
        return _Record(trial.candidate, trial.fold, (trial.seconds, seconds), scores, error)

    def collect(self, trials: Generator[Trial], routed: Routed, count: int) -> Scores:
        """Score trials on data of `count` rows. Failed fits get `error_score`, and one warning."""
        with closing(trials):
            records = [self._record(trial, routed, count) for trial in trials]
        self._report(Counter(record.error for record in records if record.error), len(records))
        records.sort(key=lambda record: (record.candidate, record.fold))
        # A callable that returns a dict names its metrics only when it succeeds.
        found = [list(record.scores[0]) for record in records if not record.error]
        names = next((names for names in found if names != ["score"]), found[0])
        sides = max(len(record.scores) for record in records)

        def table(values: Iterable[float]) -> Floats:
            return np.fromiter(values, float).reshape(records[-1].candidate + 1, -1)

        def column(side: int, name: str) -> Floats:
            scores = ({} if record.error else record.scores[side] for record in records)
            return table(score.get(name, self.error_score) for score in scores)

        test, train = ({n: column(side, n) for n in names if side < sides} for side in range(2))
        fit_time, score_time = map(table, zip(*(record.seconds for record in records), strict=True))
        return Scores(test, train, fit_time, score_time)

    def _report(self, errors: Counter[str], fits: int) -> None:
        details = "".join(f"\n{count} raised {error.strip()}" for error, count in errors.items())
        details += "\nSet error_score='raise' to see a traceback."
        if errors.total() == fits:
            raise ValueError(f"All the {fits} fits failed.{details}")
        if errors:
            warnings.warn(
                f"{errors.total()} fits failed out of a total of {fits}, and got "
                f"error_score={self.error_score}.{details}",
                FitFailedWarning,
                stacklevel=4,
            )


def _number(score: Any) -> float:
    value = score.item() if getattr(score, "size", 0) == 1 else score
    if not isinstance(value, Real):
        raise ValueError(f"scoring must return a number; got {score!r}.")
    return float(value)
