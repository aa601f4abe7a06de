"""`compress`: its arguments, the rows that it holds out, and what it reports."""

import copy
import math
import reprlib
import warnings
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from jaxsmo._util.arrays import Matrix
from jaxsmo._util.jax_settings import standard_settings
from jaxsmo.estimators import inputs, pipelines
from jaxsmo.estimators.agreement import Reference
from jaxsmo.estimators.imitation import Attempts, exact_form, goal_of, imitation
from jaxsmo.estimators.predictor import Predictor
from jaxsmo.kernels import Kernel
from jaxsmo.models.compression.examples import MOST_ROWS

DEFAULT_TOL = 0.01
# One row in so many measures the agreement, and another chooses the count and the round.
_HELD_OUT_EVERY, _MOST_HELD_OUT = 8, 10_000
# The search for a count gives up here, since a step's cost grows with the count's cube.
_LAST_COUNT = 2048


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _check_arguments(n_vectors: Any, tol: Any, n_steps: Any, random_state: Any) -> None:
    if n_vectors is not None and tol is not None:
        raise ValueError("Give n_vectors or tol, and not both.")
    if not (n_vectors is None or _is_count(n_vectors, 1)):
        given = reprlib.repr(n_vectors)  # It may be the labels, out of habit.
        raise ValueError(f"n_vectors must be a whole number of at least 1; got {given}.")
    if not (tol is None or (isinstance(tol, Real) and 0 < float(tol) < 1)):
        raise ValueError(f"tol must be a share between 0 and 1, such as 0.01; got {tol!r}.")
    for name, value in (("n_steps", n_steps), ("random_state", random_state)):
        if not _is_count(value, 0):
            raise ValueError(f"{name} must be a whole number that is not negative; got {value!r}.")


def _check_model(svm: Any) -> None:
    if inputs.is_linear_model(svm):
        raise ValueError(f"A {type(svm).__name__} has no vectors to compress: it is just weights.")
    if not isinstance(svm, Predictor):
        hint = " Pass its best_estimator_." if hasattr(svm, "best_estimator_") else ""
        raise ValueError(
            "model must be, or end in, one of jaxsmo's kernel models; got "
            f"{type(svm).__module__}.{type(svm).__name__}.{hint}"
        )
    check_is_fitted(svm)
    if not isinstance(svm.kernel_, Kernel):
        raise ValueError(
            "Compression moves the vectors, which a precomputed kernel or a plain function does "
            "not allow. Use a named kernel, or wrap a function of JAX in kernels.Function."
        )


def _checked_rows(svm: Any, X: Any) -> Matrix:
    wider, X = (svm, X) if svm._match_width is None else svm._match_width(svm, X)
    X = inputs.check_rows(wider, X, reset=False)
    inputs.check_domain(svm.kernel_, X)
    if X.shape[0] < _HELD_OUT_EVERY:
        raise ValueError(f"Compression needs at least {_HELD_OUT_EVERY} rows; X has {X.shape[0]}.")
    return X


def _record_agreement(model: Any, held_out: Reference, tol: float) -> None:
    """Set the attributes that the held-out rows give, and warn of what they show."""
    comparison = held_out.compare(model)
    model.agreement_, model.n_held_out_ = 1 - comparison.disagreement, len(comparison.losses)
    model.class_agreement_ = comparison.class_agreement
    if comparison.disagreement > tol:
        warnings.warn(
            f"tol={tol:g} was met on the rows that chose the count, but the disagreement on the "
            f"{model.n_held_out_:,} held-out rows is {comparison.disagreement:.3g}",
            stacklevel=4,
        )
    if lost := held_out.classes[comparison.is_lost].tolist():
        warnings.warn(
            f"most held-out rows lose their prediction in {len(lost):,} of the classes, such as "
            f"{lost[0]!r}. Ask for more vectors",
            stacklevel=4,
        )


def _fewest(attempts: Attempts, tol: float, least: int, most: int, full: int) -> Any:
    """Return the smallest model that meets `tol`, or `None`. Warn of what the user can change."""
    model = attempts.fewest(tol, least, most)
    count, closest = min(attempts.tried.items(), key=lambda item: (item[1].disagreement, item[0]))
    if model is None:
        warnings.warn(
            f"no model of up to {most:,} vectors met tol={tol:g}, so all {full:,} are kept. The "
            f"closest had {count:,} and a disagreement of {closest.disagreement:.3g}. Ask for a "
            "count or a larger tol, or give rows that the model was not trained on",
            stacklevel=4,
        )
    elif len(closest.counts) and len(closest.losses) * tol < 1:
        warnings.warn(
            f"{len(closest.losses):,} rows chose the count, which are too few to show a "
            f"disagreement of tol={tol:g}. That takes an X of at least "
            f"{_HELD_OUT_EVERY * math.ceil(1 / tol):,} rows",
            stacklevel=4,
        )
    return model


def _compress_svm(
    original: Any, X: Any, count: int | None, tol: float, steps: int, seed: int, verbose: bool
) -> Any:
    X, svm = _checked_rows(original, X), copy.copy(original)
    names = vars(svm).pop("feature_names_in_", None)  # The checked rows have none.
    order = np.random.default_rng(seed).permutation(X.shape[0])
    size = min(len(order) // _HELD_OUT_EVERY, _MOST_HELD_OUT)
    held_out, judged, fitted = np.split(order, [size, 2 * size])
    exact, groups, model = exact_form(svm), goal_of(svm).groups, None
    full = exact.vectors.shape[0]

    def attempts() -> Attempts:
        return Attempts(svm, X[fitted[:MOST_ROWS]], X[judged], steps, seed, verbose)

    if count is not None and count < full:
        if count < groups:
            raise ValueError(
                f"A one-vs-one model needs a vector for each of its {groups:,} classes, so "
                f"{count:,} are too few."
            )
        model = attempts().best(count)
    # A linear model predicts by its w, so fewer vectors would gain it nothing.
    elif count is None and full > groups and not svm._expansion._has_coef:
        most = max(min(full // 2, _LAST_COUNT), groups)
        model = _fewest(attempts(), tol, groups, most, full)
    model = imitation(svm, exact) if model is None else model
    _record_agreement(model, Reference(svm, X[held_out]), tol if count is None else np.inf)
    if names is not None:
        model.feature_names_in_ = names.copy()
    return model


def _steps(model: Any) -> list[Any]:
    """Return a model's transformers and then its last step, which may be in a nested pipeline."""
    front, last = pipelines.split(model)
    return [model] if last is model else [*front, *_steps(last)]


def _ending_in(svm: Any, model: Any) -> Any:
    """Return a copy of a model that has `svm` for its last step."""
    if not isinstance(model, Pipeline):
        return svm
    pipeline, (*front, (name, last)) = copy.copy(model), model.steps
    pipeline.steps = [*copy.deepcopy(front), (name, _ending_in(svm, last))]
    return pipeline


def compress(
    model: Any,
    X: Any,
    n_vectors: int | None = None,
    *,
    tol: float | None = None,
    n_steps: int = 400,
    random_state: int = 0,
    verbose: bool = False,
) -> Any:
    """Return a model with at most `n_vectors` vectors that predicts nearly as `model` does.

    `model` is a fitted kernel model or a `Pipeline` that ends in one, and X holds rows like those
    that it will predict. Without `n_vectors`, the count is about the least whose disagreement with
    `model` is within `tol`, by default 0.01. The result's `agreement_` is measured on rows of X
    that had no part in making it: the share of equal predictions, or R² for a regression.

    >>> from jaxsmo import SVC
    >>> X = np.random.default_rng(0).normal(size=(800, 2))
    >>> small = compress(SVC().fit(X, X[:, 0] * X[:, 1] > 0), X, n_vectors=8)
    >>> small.support_vectors_.shape, small.agreement_ > 0.95
    ((8, 2), True)
    """
    _check_arguments(n_vectors, tol, n_steps, random_state)
    *front, svm = _steps(model)
    _check_model(svm)
    for step in front:
        X = step.transform(X)
    # An overflow discards its round, and raises if it leaves none.
    with standard_settings(), np.errstate(over="ignore", invalid="ignore"):
        count, allowed = n_vectors and int(n_vectors), float(tol or DEFAULT_TOL)
        small = _compress_svm(svm, X, count, allowed, n_steps, int(random_state), verbose)
    return _ending_in(small, model)
