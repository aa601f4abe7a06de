"""The pairwise driver: a host loop asks a rule for each pair, and a jitted step moves it."""

import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxsmo._util import checks
from jaxsmo._util.arrays import Floats, bucket, padded
from jaxsmo.core.rules import Pair, Rule, SecondOrder, View, as_rule
from jaxsmo.core.update import as_row, take_step
from jaxsmo.engines.source import Source
from jaxsmo.kernels import Kernel, Linear
from jaxsmo.qp import optimality
from jaxsmo.qp.formulations import c_svc
from jaxsmo.qp.problem import DualProblem, stack
from jaxsmo.qp.solution import Solution, Status, conclude
from jaxsmo.runtime.backend import Backend
from jaxsmo.solvers import batch
from jaxsmo.solvers.plan import plan_fit
from jaxsmo.solvers.settings import Settings, ignore_progress

# After so many proposals, and so many more for each variable, the block driver takes over.
_PROPOSALS, _PROPOSALS_PER_VARIABLE = 2_000, 50
# Up to this size the whole kernel matrix costs less than a call for each of its rows.
_WHOLE_BYTES = 1 << 28


class Record(NamedTuple):
    """One step: βᵢ rose and βⱼ fell, leaving this dual objective and KKT gap."""

    i: int
    j: int
    objective: float
    gap: float


@dataclass
class State:
    """A run of the pairwise driver. `step` advances it in place."""

    view: View
    solution: Solution
    source: Source
    settings: Settings
    proposals: Iterator[Pair]
    min_move: float
    proposals_left: float
    has_handed_over: bool = False  # whether second-order pairs have replaced the rule
    trace: list[Record] = field(default_factory=list)

    @property
    def status(self) -> Status:
        return Status(int(self.solution.status))

    @property
    def steps(self) -> int:
        return int(self.solution.steps)

    @property
    def gap(self) -> float:
        return float(self.solution.gap)

    @property
    def objective(self) -> float:
        return float(self.solution.objective)

    @property
    def alpha(self) -> Floats:
        """The unsigned multipliers."""
        return np.asarray(np.abs(self.solution.beta))

    @property
    def b(self) -> float:
        """The intercept, for the rows as the caller gave them."""
        shift = self.source.intercept_shift(self.view.problem.sample, self.solution.coefficients)
        return float(self.solution.intercept) + shift

    @functools.cached_property
    def padded_problem(self) -> DualProblem:
        """The problem on the device, at a size that other problems share."""
        problem = self.view.problem
        single = stack([problem], 1, bucket(len(problem.sample), 128), np.float64)
        return self.source.exact.backend.put(DualProblem(*(part[0] for part in single)))


@dataclass
class PairwiseSMO:
    """SMO with one pair at a time, chosen by `selection`: a name or a `Rule`.

    A rule that runs out of proposals hands over to second-order pairs, and `run` ends with the
    float64 check. With `finish=False` the run stops where the rule does, as `RULE_EXHAUSTED`.
    `record=True` keeps every step in `State.trace`. `max_proposals` bounds the host loop, by
    default at 2,000 and 50 for each variable; `run` leaves what remains to the block driver.
    """

    selection: str | Rule = "second_order"
    tol: float = 1e-3
    finish: bool = True
    record: bool = False
    seed: int | None = 0
    max_proposals: float | None = None

    def init(self, X: Any, y: Any, C: float = 1.0, kernel: Kernel | None = None) -> State:
        """Begin a classifier for labels ±1 at alpha = 0. The kernel is linear unless given."""
        X, y = checks.labelled_rows(X, y)
        problem = c_svc(y, np.full(len(y), checks.positive("C", C, may_be_infinite=True)))
        backend = Backend.named()
        source = Source(kernel or Linear(), X, backend, may_shift=True)
        settings = Settings(checks.positive("tol", self.tol), cache_bytes=backend.cache_bytes())
        return self.start(source, problem, settings)

    def start(self, source: Source, problem: DualProblem, settings: Settings) -> State:
        """Begin any dual problem, at its `start`."""
        sample, rule = problem.sample, as_rule(self.selection, self.seed)

        gram = source.keeping_float64()
        if 8 * len(sample) ** 2 <= min(_WHOLE_BYTES, settings.cache_bytes):
            row: Callable[[int], Floats] = gram.columns(sample, sample).__getitem__
        else:
            row = functools.lru_cache(max(settings.cache_bytes // (8 * len(sample)), 2))(
                lambda i: gram.columns(sample[i : i + 1], sample).ravel()
            )
        beta = problem.start.copy()
        errors = problem.target - source.expand(sample, sample, beta)
        view = View(problem, beta, errors, source.diagonal[sample], row, settings.tol)
        limit = self.max_proposals or _PROPOSALS + _PROPOSALS_PER_VARIABLE * len(sample)
        solution = _judge(view, settings, 0)
        min_move = getattr(rule, "min_move", 0.0)
        return State(view, solution, source, settings, iter(rule.pairs(view)), min_move, limit)

    def step(self, state: State) -> State:
        """Take proposals until one moves or the run ends. An ended run is left as it is."""
        steps = state.steps
        while state.status == Status.RUNNING and state.steps == steps:
            pair = next(state.proposals, None)
            if pair is not None:
                self._try(state, pair)
            elif self.finish and not state.has_handed_over:
                state.proposals, state.min_move = SecondOrder().pairs(state.view), 0.0
                state.has_handed_over = True
            else:
                _end(state, Status.ROUNDING if state.has_handed_over else Status.RULE_EXHAUSTED)
        if state.status != Status.RUNNING and isinstance(state.proposals, Generator):
            state.proposals.close()
        return state

    def run(self, state: State) -> State:
        """Step to the end. With `finish`, the result is verified like any other fit's."""
        while state.status == Status.RUNNING:
            self.step(state)
            state.settings.report(0, state.gap)
        if self.finish and state.status != Status.NONFINITE:
            left = state.settings.max_steps - state.steps
            # The problem loses its number here, so the caller judges what is returned.
            settings = replace(state.settings, max_steps=left, finish=ignore_progress)
            problem = state.view.problem._replace(start=state.view.beta)
            (solution,) = batch.solve(state.source, [problem], settings)
            state.solution = solution._replace(steps=solution.steps + state.steps)
        return state

    def _try(self, state: State, pair: Pair) -> None:
        view, count = state.view, len(state.view.beta)
        i, j = map(int, pair)
        if not (0 <= i < count and 0 <= j < count and view.group(i) == view.group(j)):
            raise ValueError(
                f"selection proposed {pair}: not two of {count} variables in one group."
            )
        i, j = (i, j) if view.errors[i] >= view.errors[j] else (j, i)
        view.moved = False
        if view.beta[i] < view.problem.upper[i] and view.beta[j] > view.problem.lower[j]:
            problem = state.padded_problem
            beta, errors, *rows = (
                padded(vector, len(problem.target))
                for vector in (view.beta, view.errors, view.row(i), view.row(j))
            )
            move = (np.int32(i), np.int32(j)), tuple(map(as_row, rows))
            result = state.source.exact.backend.run(take_step, problem, beta, errors, *move)
            beta, errors = (np.asarray(vector)[:count] for vector in result)
            distance = max(beta[i] - view.beta[i], view.beta[j] - beta[j])
            view.moved = bool(distance > 0 and distance >= state.min_move)
        if view.moved:
            view.beta, view.errors = beta, errors
            state.solution = _judge(view, state.settings, state.steps + 1)
            if self.record:
                state.trace.append(Record(i, j, state.objective, state.gap))
        state.proposals_left -= 1
        if state.status == Status.RUNNING:
            limit = state.settings.limit_reached(state.steps)
            _end(state, limit if state.proposals_left > 0 else Status.MAX_STEPS)


def solve(
    source: Source, problems: list[DualProblem], settings: Settings, driver: PairwiseSMO
) -> list[Solution]:
    """Solve an estimator's problems in turn. The other paths verify and finish each."""
    settings.explain(str(plan_fit(source, problems, settings)[0]))
    quiet, ends = replace(settings, solver="block", explain=ignore_progress), []
    for number, problem in enumerate(problems):
        state = driver.run(driver.start(source, problem, quiet))
        if state.proposals_left <= 0:
            settings.explain(f"the rule used up its proposals, so blocks finished problem {number}")
        ends.append(state.solution)
    return ends


def _end(state: State, status: Status) -> None:
    state.solution = state.solution._replace(status=np.asarray(status))


def _judge(view: View, settings: Settings, steps: int) -> Solution:
    with np.errstate(all="ignore"):  # an unbounded problem ends with infinities
        solution = conclude(
            view.problem, view.beta, view.errors, tol=settings.tol, rounding=0.0, steps=steps
        )
    view.tol = settings.tol * max(float(optimality.gap_unit(view.problem, solution.offsets)), 0.0)
    return solution
