"""An estimator's cross-validated loss, and its gradient in the logarithms of the hyperparameters.

The estimators' own solver finds every fold's solution; only its support vectors are differentiated.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.base import clone, is_classifier

from jaxsmo._util.arrays import AnyArray, Floats, Indices, bucket, padded
from jaxsmo.estimators import fitting
from jaxsmo.estimators.base import BaseSVM, refuse_if_too_large
from jaxsmo.kernels import Kernel
from jaxsmo.models import outcome
from jaxsmo.pure import derivatives, products
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem, stack, started_near
from jaxsmo.qp.solution import Solution, Status, conclude

# From (h,) scores and their (h,) targets, ±1 for a classifier, to (h,) losses.
Loss = Callable[[Array, Array], Array]

# Support vectors are padded to this times a power of two. Finer sizes would not repay compiling.
_FEWEST_VECTORS = 256


class Unsolvable(ValueError):
    """Some hyperparameters give no usable model or loss."""


class Setting(NamedTuple):
    """The hyperparameters, or a gradient with respect to their logarithms."""

    C: AnyArray  # as a multiple of the estimator's
    kernel: Kernel
    slope: AnyArray  # multiplies the scores before the loss


class _Test(NamedTuple):
    """The held-out rows of one binary or regression problem."""

    rows: AnyArray  # (h,) row numbers, or (h, d) rows
    targets: AnyArray  # (h,)
    weights: AnyArray  # (h,)


def _loss_and_gradient(
    setting: Setting, X: Array, solved: DualProblem, test: _Test, *, loss: Loss
) -> tuple[Array, Setting]:
    """Differentiate one problem's loss; `solved` has its solution for a start."""

    def total(factors: Setting) -> Array:
        _, kernel, slope = jax.tree.map(jnp.multiply, setting, factors)
        problem = solved.scaled(factors.C)
        sums = (problem.groups * problem.start).sum(1)
        beta, errors, _ = derivatives.follow(kernel, X, problem, sums, solved.start)
        end = conclude(problem, beta, errors, tol=0, rounding=0, steps=0)
        scores = products.times(kernel, test.rows, X, end.coefficients) + end.intercept
        losses = loss(slope * scores, test.targets)
        if jnp.shape(losses) != scores.shape:
            raise ValueError("loss must return one value for each row.")
        return jnp.sum(test.weights * losses)

    value, gradient = jax.value_and_grad(total)(jax.tree.map(jnp.ones_like, setting))
    return value, gradient


def _all_tests(model: BaseSVM, y: Any, weight: Floats) -> dict[int, _Test]:
    """Return the rows that each of the model's scores is judged on."""
    unit = clone(model).set_params(C=1.0) if hasattr(model, "C") else model
    task, tests = fitting.pose(unit, y, weight), {}
    for output, problem in zip(task.outputs, task.problems, strict=True):
        copies = 1 if is_classifier(model) else 2
        rows, target, upper, lower = (
            field.reshape(copies, -1)
            for field in (problem.sample, problem.target, problem.upper, problem.lower)
        )
        targets = np.sign(upper + lower)[0] if is_classifier(model) else target.mean(0)
        tests[output] = _Test(rows[0], targets, (upper - lower)[0])
    return tests


class HeldOutLoss:
    """The weighted mean loss over all folds. Each call starts from the last one's solutions."""

    def __init__(
        self,
        model: BaseSVM,
        kernel: Kernel,
        data: tuple[Floats, Any, Floats],
        splits: Iterable[tuple[Indices, Indices]],
        loss: Loss,
    ) -> None:
        X, y, weight = data
        self._model, self._loss = model, loss
        self._posed: list[DualProblem] = []
        self._tests: list[_Test] = []
        tests, variables = _all_tests(model, y, weight), 0
        for train, test in splits:
            uses, is_held = np.zeros(len(X)), np.zeros(len(X), bool)
            np.add.at(uses, train, 1)
            is_held[test] = True
            if uses[is_held].any():
                raise ValueError(
                    "cv tests on rows that it trains on, which would flatter the loss."
                )
            # Held-out rows have no weight, so they sway neither the fit nor its class weights.
            task = fitting.pose(model, y, weight * uses)
            for output, problem in zip(task.outputs, task.problems, strict=True):
                held = is_held[tests[output].rows]
                if held.any():
                    self._posed.append(problem)
                    self._tests.append(_Test(*(field[held] for field in tests[output])))
                    variables += len(problem.sample)
            refuse_if_too_large(variables, len(self._posed))
        if not self._posed:
            raise ValueError("cv holds out no row of positive weight.")
        self.backend, _ = fitting.backend_for(
            model, X, [len(problem.sample) for problem in self._posed]
        )
        self._source = fitting.source_for(model, kernel, X, self.backend)
        self._rows = self._source.shifted_rows()
        self._solved, self._C, self._size = self._posed, 1.0, 0
        self.steps = 0  # of the last call
        self.shortfall: str | None = None  # why a call's solutions missed `tol`, if any did

    def _solve(self, setting: Setting) -> None:
        model, source = self._model, self._source.with_kernel(setting.kernel)
        problems = [
            started_near(posed.scaled(setting.C), last.start * (setting.C / self._C))
            for posed, last in zip(self._posed, self._solved, strict=True)
        ]
        settings = fitting.settings_for(model, source.backend)
        try:
            tighter = replace(settings, tol=derivatives.SETTLED * settings.tol)
            solutions = [
                _judged(end, model.tol) for end in fitting.solve(model, source, problems, tighter)
            ]
        except ValueError as error:  # the kernel's values overflow
            raise Unsolvable(str(error)) from error
        for problem, solution in zip(problems, solutions, strict=True):
            if reason := outcome.failure(source, problem, solution, model.tol):
                raise Unsolvable(reason)
        self._solved = [p._replace(start=s.beta) for p, s in zip(problems, solutions, strict=True)]
        self._C, self.steps = setting.C, sum(int(solution.steps) for solution in solutions)
        self.shortfall = outcome.shortfall(solutions, model.tol) or self.shortfall

    def __call__(self, setting: Setting) -> tuple[float, Setting]:
        self._solve(setting)
        parts = [_essential(problem) for problem in self._solved]
        largest = max(len(part.sample) for part in parts)
        # Each size is a compiled program, so all problems share one, which is kept while it fits.
        if not largest <= self._size < 4 * max(largest, _FEWEST_VECTORS):
            longest = max(len(problem.sample) for problem in self._posed)
            self._size = min(bucket(largest, _FEWEST_VECTORS), longest)
        size, held = self._size, max(len(test.rows) for test in self._tests)
        weight = sum(test.weights.sum() for test in self._tests)
        total: Any = None
        for part, (rows, targets, weights) in zip(parts, self._tests, strict=True):
            problem = DualProblem(*(field[0] for field in stack([part], 1, size, np.float64)))
            # Padding repeats real rows, on which the loss and the kernel are known to be finite.
            result = self.backend.precise.run(
                _loss_and_gradient,
                setting,
                self._rows[np.resize(part.sample, size)],
                problem._replace(sample=np.arange(size)),
                _Test(
                    self._rows[np.resize(rows, held)],
                    np.resize(targets, held),
                    padded(weights / weight, held),
                ),
                loss=self._loss,
            )
            result = jax.device_get(result)
            total = result if total is None else jax.tree.map(np.add, total, result)
        return float(total[0]), total[1]


def _judged(end: Solution, tol: float) -> Solution:
    """Count a solution that was meant to be more exact as converged if it is within `tol`."""
    return end._replace(status=Status.CONVERGED) if end.gap <= tol / 2 else end


def _essential(solved: DualProblem) -> DualProblem:
    """Keep only the support vectors, unless a group has no free one to set its offset."""
    has_free = optimality.has_free(solved, solved.start)
    return solved.take(np.flatnonzero(solved.start)) if has_free.all() else solved
