"""SMO by decomposition, for one problem: from its start to a verified solution.

The loop is in `Decomposition._solve`. It holds no kernel values and runs no program. It yields a
request whenever it needs either, and `solvers.block` answers. The *aim* is the gap at which the
loop stops: a little under `tol`, to leave room for rounding.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, fitting
from jaxsmo.engines.blocks import Block
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem, in_float64
from jaxsmo.qp.rounding import gap_rounding
from jaxsmo.qp.solution import AIM, Solution, Status, conclude
from jaxsmo.solvers import verify, working_set
from jaxsmo.solvers.ill_conditioned import fallback, polish
from jaxsmo.solvers.ill_conditioned.margin import MarginWatch
from jaxsmo.solvers.ill_conditioned.progress import Progress, exact_errors
from jaxsmo.solvers.requests import Products, Request, Requesting, SolvedBlock
from jaxsmo.solvers.settings import Course, Settings, ignore_progress
from jaxsmo.solvers.shrinking import ActiveSet, PendingUpdate

# A problem may be solved further by this share of `tol`, if that leaves no variable in doubt.
_MOST_DOUBT = 0.8
# A block is solved to this share of the gap, because the next block would undo any more.
_BLOCK_PROGRESS = 0.1
# The gap falls to this share of itself between two admissions of new rows.
_ADMISSION_PROGRESS = 0.5
# The first unshrinking comes at this multiple of the aim. A violator found later undoes more work.
_EARLY_UNSHRINKING = 150
# The rows of the first sample, and the most by which one admission multiplies the rows seen.
_FIRST_ROWS, _GROWTH = 512, 3.0
# An admission is sized to bring about this many support vectors.
_NEW_VECTORS = 1024
# If at most this share of the variables is at a non-zero bound, the check recomputes those too.
_FEW_AT_BOUNDS = 0.05
# A problem gives up after this many checks. Only rounding can make them fail again and again.
_CHECKS = 12


class Decomposition:
    """The state of one problem in the block driver.

    `scale` is each variable's rounding scale, and `diagonal()` gives its own kernel value. `dtype`
    is that of the fast kernel values, and `steps` counts what another path has spent already.
    `note` is told each new β, and `finish` the solution. See `working_set.choose` for
    `keeps_blocks_small`.
    """

    def __init__(
        self,
        problem: DualProblem,
        settings: Settings,
        *,
        scale: Floats,
        diagonal: Callable[[], Floats],
        dtype: type[np.floating],
        steps: int,
        keeps_blocks_small: bool,
        note: Callable[[Floats], None],
        finish: Callable[[Solution], None] = ignore_progress,
    ) -> None:
        self.problem, self.settings, self.steps = problem, settings, steps
        self.active = ActiveSet(problem)
        self.drift = verify.Drift(scale, dtype)
        self.progress = Progress(len(scale), diagonal, steps)
        self._margin = MarginWatch(problem, scale, diagonal)
        self.products = Products(problem.sample)
        self.is_exact = dtype is np.float64 or self.progress.is_slow
        self.status, self._checks = Status.RUNNING, 0
        self.gap, self._last_steps, self._note = np.inf, np.inf, note
        self._diagonal, self._finish, self._admitted = diagonal, finish, 1.0
        self._moved, self._keeps_blocks_small = np.zeros(0, np.intp), keeps_blocks_small

    @property
    def course(self) -> Course:
        return Course(self._admitted, self.steps / len(self.problem.sample), self.gap)

    def run(self) -> Requesting[Solution]:
        """Yield requests until the problem has its solution, which is the generator's value."""
        end, scale = (yield from self._solve()), self.drift.scale
        end = yield from fallback.usable(
            self.problem, end, scale, self.products, self._solve_another
        )
        self._finish(end)
        return end

    def _solve(self) -> Requesting[Solution]:
        """Solve blocks until the active gap is within the aim, unshrink, check, and repeat."""
        yield from self._admit_in_portions()
        if not self._is_settled() and self.gap > _EARLY_UNSHRINKING * self._aim:
            yield from self._solve_blocks_until(_EARLY_UNSHRINKING * self._aim)
        yield from self._unshrink()
        while True:
            while self.active.is_shrunk or not self._is_settled():
                if self._wants_remedy and not self._is_settled():
                    yield from self._remedy()
                yield from self._solve_blocks_until(0.0)
                yield from self._unshrink()
            self._checks += 1
            solution = yield from self._check(is_last=self._checks == _CHECKS)
            if solution.status != Status.RUNNING:
                return solution
            # From exact errors, a small correction in float32 is rounded far less than the fit was.
            self.is_exact |= self.progress.is_slow or self._checks > 1

    def _admit_in_portions(self) -> Requesting[None]:
        """Grow the problem from a random sample of its rows.

        A sample gives roughly the right function at little cost. Against it most later rows are
        plainly no support vectors, and are shrunk at once.
        """
        active, count = self.active, len(self.problem.sample)
        started = np.flatnonzero(self.problem.start)
        self._account(started, self.problem.start[started])
        if len(started) or not self.settings.shrinking or count <= 2 * _FIRST_ROWS:
            yield from self._admit([active.from_scratch(np.arange(count))])
            return
        order = np.argsort(working_set.row_hash(self.problem.sample))
        seen, arriving = 0, _FIRST_ROWS
        while True:
            stop = min(seen + arriving, count)
            newcomers = np.sort(order[seen:stop])
            yield from self._admit([active.from_scratch(newcomers)])
            self._admitted = stop / count
            if stop == count:
                return
            self._measure()
            yield from self._solve_blocks_until(_ADMISSION_PROGRESS * self.gap)
            rate = max(int(np.count_nonzero(active.all_beta[newcomers])), 1) / len(newcomers)
            seen = stop
            arriving = int(min(max(_NEW_VECTORS / rate, seen / 16), _GROWTH * seen))

    def _solve_blocks_until(self, enough: float) -> Requesting[None]:
        """Solve blocks until the active gap is settled or is `enough`."""
        for blocks in itertools.count():
            if self._is_settled() or (blocks and (self.gap <= enough or self._wants_remedy)):
                return
            self.settings.report(0, self.gap / (self._unit or 1))
            if self.settings.shrinking:
                self.active.shrink(self._ends)
            yield from self._solve_block(enough)

    def _solve_block(self, enough: float) -> Requesting[None]:
        """Choose a working set, have the inner loop solve it, and update the active errors."""
        active, progress = self.active, self.progress
        places = working_set.choose(
            active,
            self._ends,
            self._moved,
            last_steps=self._last_steps,
            keeps_small=self._keeps_blocks_small,
        )
        part = active.problem.take(places)._replace(start=active.beta[places])
        # Only differences within a group matter, and float32 resolves them best near zero.
        offsets = (self._ends.middle[:, None] * part.groups).sum(0)
        errors = active.errors[places] - offsets
        is_all = len(places) == len(active.members)
        # With nu-SVC the aim moves with the margin, so even the last block goes by stages.
        is_last = is_all and not self.problem.margin_weights.any()
        size = fitting(len(places), working_set.BLOCK_SIZES)
        block_gap = enough * AIM if is_last else _BLOCK_PROGRESS * self.gap
        stop_gap = max(self._aim * AIM, block_gap)
        limit = progress.step_limit(size, int(optimality.is_free(part, part.start).sum()))
        allowed = int(min(limit, self.settings.max_steps - self.steps))
        block = Block(part, errors, 0.0, stop_gap, allowed, progress.is_slow)
        solved: SolvedBlock = yield Request(block, self.is_exact)
        self.steps, self._last_steps = self.steps + solved.steps, solved.steps
        beta, new_errors = solved.beta, solved.errors
        if not np.isfinite(new_errors).all():
            self.status = Status.NONFINITE
            return
        if beta.dtype != np.float64:
            beta = in_float64(part, beta)
        if solved.steps == limit and solved.matrix is not None:
            free = int(optimality.is_free(part, beta).sum())
            beta, new_errors = polish.polish(solved.matrix, part, beta, new_errors)
            progress.record_polish(free, free - int(optimality.is_free(part, beta).sum()))
        gain = float(((beta - part.start) * (errors + new_errors)).sum()) / 2
        progress.record(size, solved.steps, gap=self.gap, gain=gain)
        changed, change = active.move(places, part, beta)
        self._moved = changed
        self._note(active.all_beta)
        self._account(changed, change)
        active.errors[places] = new_errors + offsets
        if not is_all:
            yield from self._update_outside(places, changed, change)

    def _update_outside(
        self, places: Indices, changed: Indices, change: Floats
    ) -> Requesting[None]:
        """Bring up to date the active errors that are not at a block's `places`."""
        is_outside = np.ones(len(self.active.members), bool)
        is_outside[places] = False
        outside = PendingUpdate(self.active.members[is_outside], changed, change)
        self.progress.record_product(len(outside.variables) * len(changed))
        self.active.errors[is_outside] -= yield from self.products.one(
            outside, is_exact=self.is_exact
        )

    def _unshrink(self) -> Requesting[None]:
        """Bring every shrunk variable up to date, and make it active again."""
        if self.active.is_shrunk:
            updates = self.active.unshrink()
            self._account(updates[-1].changed, updates[-1].change, is_unshrinking=True)
            yield from self._admit(updates)

    def _admit(self, updates: list[PendingUpdate]) -> Requesting[None]:
        products = self.products.each(updates, is_exact=self.is_exact)
        self.active.admit(updates, (yield from products))

    def _account(self, changed: Indices, change: Floats, *, is_unshrinking: bool = False) -> None:
        """Add the rounding of one update of the errors to the estimate of their drift."""
        if not self.is_exact or self.drift.is_float64:
            (self.drift.catch_up if is_unshrinking else self.drift.add)(changed, change)

    def _is_settled(self) -> bool:
        """Measure, and say whether steps at the present precision have nothing more to give."""
        self._measure()
        if self.status == Status.RUNNING and self.gap > self._aim:
            limit = self.settings.limit_reached(self.steps)
            self.status = Status.STALLED if self.progress.has_stalled else limit
        needs_float64 = self.progress.is_slow and not self.is_exact
        return self.status != Status.RUNNING or self.gap <= self._aim or needs_float64

    def _measure(self) -> None:
        """Find the active variables' gap, and the gap to aim for."""
        active = self.active
        self._ends = ends = optimality.extremes(active.errors, active.masks)
        self.gap = float(ends.gap)
        offsets = ends.middle
        # The offsets that `conclude` uses cost more, and can give nu-SVC a smaller unit.
        if self._checks and self.problem.margin_weights.any():
            offsets = optimality.offsets(active.problem, active.beta, active.errors)
        self._unit = max(float(optimality.gap_unit(self.problem, offsets)), 0.0)
        if self.is_exact:
            scale = self.drift.scale[active.members]
            rounding = float(gap_rounding(active.problem, scale, active.beta))
        else:
            rounding = self.drift.typical
        tol = self.settings.tol * self._unit
        # Going a little further is cheaper than checking every free variable in float64.
        doubt = 0.0 if self.is_exact else self.drift.usual_doubt
        allowance = max(rounding, doubt if doubt < _MOST_DOUBT * tol else 0.0)
        self._aim = max(AIM * tol - allowance, rounding)
        if np.isnan(self.gap) or self.gap == np.inf:
            self.status = Status.NONFINITE

    def _check(self, *, is_last: bool) -> Requesting[Solution]:
        """Recompute in float64 every error that could decide convergence, and judge the result.

        If the problem is still open it goes on with those variables active.
        """
        active, problem, tol = self.active, self.problem, self.settings.tol
        beta, errors = active.beta, active.errors  # All are active after an unshrinking.
        rounding = gap_rounding(problem, self.drift.scale, beta)
        is_known = np.zeros(len(beta), bool)
        if self.status == Status.NONFINITE:
            errors[:], is_known[:] = np.nan, True
        self.drift.begin_check(beta)
        is_cut_short = self.status in (Status.MAX_STEPS, Status.MAX_TIME)
        # Errors at a bound weigh most in the objective, so they are made exact too if they are few.
        is_bound = (beta != 0) & ~optimality.is_free(problem, beta)
        is_bound &= is_bound.mean() <= _FEW_AT_BOUNDS
        while not is_known.all():
            self._measure()
            limit = max(tol * self._unit, self.gap if is_cut_short else 0) - rounding
            bounds = self.drift.bounds()
            doubt = verify.in_doubt(errors, active.masks, bounds, limit, probe=not is_known.any())
            fresh = np.flatnonzero((doubt | is_bound) & ~is_known)
            if not len(fresh):
                break
            product = yield from self.products.one(active.from_scratch(fresh), is_exact=True)
            exact = problem.target[fresh] - product
            self.drift.recomputed(fresh, exact - errors[fresh])
            errors[fresh], is_known[fresh] = exact, True
        self._measure()
        if self.status == Status.RUNNING and (
            is_last or (self.is_exact and self.gap <= 4 * rounding)
        ):
            self.status = Status.ROUNDING
        solution = conclude(
            problem,
            beta,
            errors,
            tol=tol,
            rounding=rounding,
            steps=self.steps,
            otherwise=self.status,
        )
        if solution.status != Status.CONVERGED and solution.gap <= tol and self._unit:
            # Only its uncertainty kept this gap from passing, so alone it would mislead.
            solution = solution._replace(gap=solution.gap + rounding / self._unit)
        if solution.status == Status.RUNNING:
            active.shrink_to(is_known | (active.violations(self._ends) >= 0))
        return solution

    @property
    def _wants_remedy(self) -> bool:
        progress = self.progress
        is_due = progress.is_slow and progress.total_work > self._margin.due
        return progress.wants_restart or is_due

    def _remedy(self) -> Requesting[None]:
        """Give up if the margin has collapsed, or else restart if that is due."""
        yield from self._unshrink()
        active, progress, margin, problem = self.active, self.progress, self._margin, self.problem
        beta, errors = active.beta, active.errors
        errors[:] = yield from exact_errors(problem, beta, self.products)
        if margin.has_collapsed(beta, errors, progress.total_work):
            self.status = Status.STALLED
        elif progress.wants_restart:
            better = yield from progress.restart(
                problem, beta, errors, self.products, aim=self._aim, most_work=margin.most_work
            )
            if better is not None:
                active.move(np.arange(len(beta)), problem, better[0])
                errors[:] = better[1]

    def _solve_another(self, problem: DualProblem) -> Requesting[Solution]:
        """Solve another problem over the same variables, within what is left of the limits."""
        return Decomposition(
            problem,
            replace(self.settings, max_steps=self.settings.max_steps - self.steps),
            scale=self.drift.scale,
            diagonal=self._diagonal,
            dtype=np.float64,
            steps=0,
            keeps_blocks_small=self._keeps_blocks_small,
            note=ignore_progress,
        )._solve()
