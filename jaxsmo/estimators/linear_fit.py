"""The fit of a `LinearSVC` or `LinearSVR` on validated rows. `fit` and the searches both use it."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsmo._util.arrays import Floats, as_dense, retain_freed_memory
from jaxsmo._util.memory import require_memory
from jaxsmo.engines.linear import LinearEngine
from jaxsmo.estimators.progress import showing_progress
from jaxsmo.gram.sparse import without_empty_columns
from jaxsmo.models import outcome
from jaxsmo.qp.solution import Status
from jaxsmo.solvers import plan
from jaxsmo.solvers.linear import primal
from jaxsmo.solvers.linear.objective import Problems
from jaxsmo.solvers.settings import Settings

if TYPE_CHECKING:
    from jaxsmo.estimators.linear import BaseLinear

# What a fit keeps for each weight: its start, its result and the model's copy.
_BYTES_PER_WEIGHT = 24


class Outputs(NamedTuple):
    """`count` problems of m variables. They are built a few at a time, to bound the memory."""

    count: int  # type: ignore[assignment]
    variables: int
    # Returns the (p, m) targets of some outputs, and their weights with the sign of β.
    pose: Callable[[slice], tuple[Floats, Floats]]


class LinearRows:
    """Validated rows, with what the fits on them can share."""

    def __init__(self, X: Any) -> None:
        self.width = X.shape[1]
        self._X, self.columns = without_empty_columns(X)
        self._engines: dict[Any, LinearEngine] = {}

    def engine(self, model: BaseLinear, outputs: Outputs) -> LinearEngine:
        shape = int(model.fit_intercept), outputs.variables
        if (key := (shape, model.device)) not in self._engines:
            self._engines[key] = plan.plan_linear_engine(
                self._X, np.ones(shape), outputs.count, model.device
            )
        return self._engines[key]


def _start(rows: LinearRows, last: BaseLinear | None, shape: tuple[int, int]) -> Floats:
    """Return θ at the weights of the `last` model, if their shape is right, or else at zero."""
    theta = np.zeros(shape)
    if last is not None and last.weights_by_output().shape == (shape[0], rows.width):
        weights = last.weights_by_output()[:, rows.columns]
        theta[:, : weights.shape[1]] = as_dense(weights)
        theta[:, weights.shape[1] :] = np.reshape(last.intercept_, (-1, 1))
    return theta


def fit_rows(
    model: BaseLinear,
    rows: LinearRows,
    y: Any,
    weight: Floats,
    last: BaseLinear | None = None,
    began: float | None = None,
) -> str | None:
    """Set the fitted attributes, starting from the `last` model. Say why it missed `tol`, if so."""
    deadline = (began or time.monotonic()) + (model.max_time or math.inf)
    outputs, is_squared = model._pose(y, weight), model.loss.startswith("squared")
    subject = f"A model of {outputs.count:,} outputs and {rows.width:,} columns"
    require_memory(outputs.count * rows.width * _BYTES_PER_WEIGHT, subject)
    retain_freed_memory()
    engine = rows.engine(model, outputs)
    width, penalty = engine.columns - model.fit_intercept, np.ones(engine.columns)
    penalty[width:] = 1 / model.intercept_scaling**2 if model.fit_intercept else 0

    def pose(some: slice) -> Problems:
        target, signed = outputs.pose(some)
        signed = model.C * signed
        bound = np.where(signed == 0, 0, np.copysign(np.inf, signed)) if is_squared else signed
        box, sums = (np.minimum(bound, 0), np.maximum(bound, 0)), np.zeros((len(target), 1))
        return Problems(target, *box, np.abs(signed), sums * penalty, penalty, is_squared)

    limits = Settings(
        float(model.tol), math.inf if model.max_iter == -1 else model.max_iter, deadline
    )
    with showing_progress(limits, outputs.count, bool(model.verbose)) as settings:
        start = _start(rows, last, (outputs.count, len(penalty)))
        may_sweep = plan.repays_sweeps(engine, outputs.count, model.loss, model.C)
        ends = primal.solve(engine, pose, start, settings, may_sweep=may_sweep)
    if any(end.status == Status.NONFINITE for end in ends):
        raise ValueError("X, y or C is too large to solve with in float64. Scale X and y.")
    # In column order, the weights need no copy to multiply sparse rows.
    coef = np.zeros((len(ends), rows.width), order="F")
    theta = np.array([end.theta for end in ends])
    coef[:, rows.columns] = theta[:, :width]
    model.coef_ = coef if len(coef) > 1 or hasattr(model, "classes_") else coef[0]
    model.intercept_ = theta[:, width].copy() if model.fit_intercept else 0.0
    model.shape_fit_ = (len(weight), rows.width)
    model.n_iter_ = max(end.iterations for end in ends)
    model.objective_ = np.array([end.objective for end in ends])
    model.duality_gap_ = float(max(end.gap for end in ends))
    model.converged_ = all(end.status == Status.CONVERGED for end in ends)
    return outcome.shortfall(ends, model.tol, "relative duality gap")
