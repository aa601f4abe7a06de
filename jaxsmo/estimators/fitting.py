"""The stages of a fit, as functions of an estimator. `fit` and the searches both use them.

In order: `pose`, `backend_for`, `source_for`, `settings_for`, `solve` and `adopt`.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sklearn.utils import check_random_state

from jaxsmo._util.arrays import Floats, Indices
from jaxsmo.engines.placement import Uploads
from jaxsmo.engines.several_hosts import HostsMatrix, HostsSource
from jaxsmo.engines.source import Source
from jaxsmo.estimators import inputs
from jaxsmo.gram.sources import AnyKernel
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution, Status
from jaxsmo.runtime.backend import Backend
from jaxsmo.solvers import batch, pairwise, plan
from jaxsmo.solvers.settings import Settings

if TYPE_CHECKING:
    from jaxsmo.estimators.base import BaseSVM

# The statuses of a solve that one of the caller's limits cut short.
LIMITS = (Status.MAX_STEPS, Status.MAX_TIME)


@dataclass
class Task:
    """The dual problems of one fit, over the caller's row numbers."""

    problems: Sequence[DualProblem]
    outputs: list[int]  # which of the model's scores each problem gives
    constants: Floats  # (p,) the scores that need no problem; the rest are overwritten
    classes: Indices | None = None  # (n,) each row's class, by which support vectors are sorted
    # Problems solved in the same batch for the estimator's own use, and what it needs for that.
    extras: list[DualProblem] = field(default_factory=list)
    context: Any = None

    @property
    def with_extras(self) -> Sequence[DualProblem]:
        return [*self.problems, *self.extras] if self.extras else self.problems


@contextmanager
def restored_on_failure(model: Any) -> Iterator[None]:
    """Leave a model as it was if its fit fails or is interrupted."""
    before = dict(vars(model))
    try:
        yield
    except BaseException:
        vars(model).clear()
        vars(model).update(before)
        raise


def pose(model: BaseSVM, y: Any, weight: Floats) -> Task:
    """Validate y and build the model's problems. A classifier also records its classes."""
    return model._pose(y, weight)


def backend_for(model: BaseSVM, X: Any, sizes: list[int]) -> tuple[Backend, str]:
    """Return where to solve problems of so many variables over the rows of X, and the reason."""
    return plan.plan_backend(X, sizes, model.device, model.n_devices)


def source_for(
    model: BaseSVM, kernel: AnyKernel, X: Any, backend: Backend, uploads: Uploads | None = None
) -> Source:
    """Return the source of the kernel's values on X, or raise if the kernel does not suit X."""
    kind = HostsSource if isinstance(X, HostsMatrix) else Source
    source = kind(kernel, X, backend, may_shift=model._is_balanced, uploads=uploads)
    inputs.check_domain(kernel, X)
    inputs.check_symmetry(source)
    return source


def settings_for(model: BaseSVM, backend: Backend, began: float | None = None) -> Settings:
    """Return the solver's settings. The time limit counts from `began`, or else from now."""
    return Settings(
        tol=float(model.tol),
        max_steps=math.inf if model.max_iter == -1 else model.max_iter,
        deadline=(began or time.monotonic()) + (model.max_time or math.inf),
        cache_bytes=backend.cache_bytes(model.cache_size),
        shrinking=model.shrinking,
        solver=plan.solver_name(model.solver, model.selection),
    )


def solve(
    model: BaseSVM, source: Source, problems: Sequence[DualProblem], settings: Settings
) -> Sequence[Solution]:
    """Solve problems over the rows of `source`, by the solver that the model names."""
    if settings.solver != "pairwise":
        return batch.solve(source, problems, settings)
    state = getattr(model, "random_state", None)
    seed = 0 if state is None else int(check_random_state(state).randint(2**31 - 1))
    driver = pairwise.PairwiseSMO(model.selection, seed=seed)
    return pairwise.solve(source, list(problems), settings, driver)


def intercept(model: BaseSVM, problem: DualProblem, solution: Solution) -> float:
    """Return the intercept that the model takes from one of its solutions."""
    return float(model._intercept(problem.unit, solution))


def adopt(
    model: BaseSVM, X: Any, source: Source, places: Indices, task: Task, ends: Sequence[Solution]
) -> None:
    """Set the fitted attributes from the solutions of the task's problems and of its extras.

    Row i of X is row `places[i]` of `source`.
    """
    count = len(task.problems)
    own, extra = (ends[:count], ends[count:]) if task.extras else (ends, [])
    # A fold that a limit cut short makes the probabilities as doubtful as any other result.
    model._adopt(X, source, task, own, [end for end in extra if end.status in LIMITS])
    if task.extras:
        model._use_extras(source, places, task, extra)
