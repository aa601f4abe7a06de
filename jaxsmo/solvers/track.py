"""The block driver's course for one problem, from its start to a verified solution.

A `Track` does no kernel work. It yields requests, so that the driver can serve those of many
problems together, and receives their results.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from jaxsmo.arrays import Floats, Indices, fitting
from jaxsmo.gram.base import Product
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem, make_feasible
from jaxsmo.qp.solution import Solution, Status, conclude
from jaxsmo.solvers import choice, newton, rounding
from jaxsmo.solvers.active import ActiveSet, Backlog
from jaxsmo.solvers.lanes import Block
from jaxsmo.solvers.settings import Settings


class Request(NamedTuple):
    """A `Block`, answered by a `Solved`, or products, answered by a list of vectors."""

    work: Block | list[Product]
    is_exact: bool  # whether it needs float64 kernel values


class Solved(NamedTuple):
    beta: Floats
    errors: Floats
    steps: int
    matrix: Floats | None  # the block's kernel values, if it asked for them


T = TypeVar("T")
Course: TypeAlias = Generator[Request, Any, T]

# Solving to a little under `tol` leaves room for rounding, so that few rows need the check.
AIM = 0.9
# A block is solved to this share of the gap: more would be undone by the next block.
_BLOCK_PROGRESS = 0.1
# The gap falls to this share between admissions of new rows, and between reviews of parked ones.
_ADMISSION_PROGRESS, _REVIEW_PROGRESS = 0.5, 0.1
# Rows in the first sample, and the most by which one admission multiplies the rows seen.
_FIRST_ROWS, _GROWTH = 512, 3.0
# Violators that one admission should bring.
_ARRIVALS = 1024
# Steps per variable after which a block is crawling, and steps between exact solves from then on.
CRAWLING_STEPS, _POLISHED_STEPS = 100, 5
# Rounds without a better gap or objective after which a problem has stalled.
_PATIENCE = 30
# Checks that may fail in float64, which only rounding can cause again and again.
_RECHECKS = 12


def _lottery(samples: Indices) -> Indices:
    """Return a fixed pseudo-random ticket for each row, the same in every problem over it."""
    mixed = samples.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(mixed >> np.uint64(33), np.int32)


class Track:
    """The state of one problem in the block driver.

    `scale` is each variable's rounding scale and `dtype` that of the fast kernel values. A problem
    known to be ill-conditioned starts with `is_crawling`.
    """

    def __init__(
        self,
        problem: DualProblem,
        scale: Floats,
        dtype: type[np.floating],
        settings: Settings,
        *,
        steps: int = 0,
        is_crawling: bool = False,
    ) -> None:
        self.problem, self.settings, self.steps = problem, settings, steps
        self.active = ActiveSet(problem)
        self.drift = rounding.Drift(scale, dtype)
        self.is_exact = dtype is np.float64
        self.is_crawling = is_crawling
        self._was_checked = False
        self.status = Status.RUNNING
        self.gap = np.inf
        self._has_twins = np.bincount(problem.sample).max() > 1
        self._recent = np.zeros(len(scale), bool)
        self._best_gap, self._idle_rounds, self._gained = np.inf, 0, 0.0

    def run(self) -> Course[Solution]:
        yield from self._take_in_rows()
        for _ in range(_RECHECKS):
            while True:
                yield from self._descend(_REVIEW_PROGRESS if self.active.has_parked else 0)
                yield from self._review()
                if self._is_settled(self._measure()):
                    break
            solution = yield from self._check()
            if solution.status != Status.RUNNING:
                return solution
        return solution._replace(status=np.asarray(Status.ROUNDING))

    def _products(self, backlogs: list[Backlog], is_exact: bool) -> Course[list[Floats]]:
        """Return K[variables, changed] @ change for each backlog."""
        products, expansions = [], []
        for variables, changed, change in backlogs:
            rows, columns = self.problem.sample[variables], self.problem.sample[changed]
            expansion: Indices | slice = slice(None)
            if self._has_twins:
                rows, expansion = np.unique(rows, return_inverse=True)
                columns, merged = np.unique(columns, return_inverse=True)
                change = np.bincount(merged, change, len(columns))
                columns, change = columns[change != 0], change[change != 0]
            products.append(Product(rows, columns, change))
            expansions.append(expansion)
        needed = [p for p in products if len(p.rows) and len(p.columns)]
        answers = iter((yield Request(needed, is_exact)) if needed else ())
        return [
            (next(answers) if len(p.rows) and len(p.columns) else np.zeros(len(p.rows)))[expansion]
            for p, expansion in zip(products, expansions, strict=True)
        ]

    def _admit(self, backlogs: list[Backlog]) -> Course[None]:
        self.active.admit(backlogs, (yield from self._products(backlogs, is_exact=False)))

    def _take_in_rows(self) -> Course[None]:
        """Grow the problem from a random sample of its rows.

        A sample gives roughly the right function at little cost. Against it most later rows are
        plainly no support vectors, and are parked at once.
        """
        active, count = self.active, len(self.problem.sample)
        started = np.flatnonzero(self.problem.start)
        self.drift.add(started, self.problem.start[started])
        if len(started) or not self.settings.shrinking or count <= 2 * _FIRST_ROWS:
            yield from self._admit([active.newcomers(np.arange(count))])
            return
        order = np.argsort(_lottery(self.problem.sample))
        seen, arriving = 0, _FIRST_ROWS
        while True:
            # A small remainder is not worth a turn of its own.
            stop = count if seen + 1.5 * arriving > count else seen + arriving
            newcomers = np.sort(order[seen:stop])
            yield from self._admit([active.newcomers(newcomers)])
            if stop == count:
                return
            yield from self._descend(_ADMISSION_PROGRESS)
            rate = max(int(np.count_nonzero(active.all_beta[newcomers])), 1) / len(newcomers)
            seen = stop
            arriving = int(min(max(_ARRIVALS / rate, seen / 16), _GROWTH * seen))

    def _review(self) -> Course[None]:
        """Bring every parked variable up to date and back."""
        if self.active.has_parked:
            backlogs = self.active.release()
            self.drift.add(backlogs[-1].changed, backlogs[-1].change)
            yield from self._admit(backlogs)
            self._best_gap = np.inf

    def _measure(self) -> optimality.Extremes:
        """Find the active variables' gap, and the gap to aim for."""
        active = self.active
        ends = optimality.extremes(active.errors, active.freedom)
        self.gap = float(ends.gap)
        self._unit = max(float(optimality.gap_unit(self.problem, ends.middle)), 0.0)
        if self.is_exact:
            scale = self.drift.scale[active.members]
            floor = float(rounding.gap_rounding(active.problem, scale, active.beta))
        else:
            floor = self.drift.typical
        self._aim = max(AIM * self.settings.tol * self._unit - floor, floor)
        if np.isnan(self.gap) or self.gap == np.inf:
            self.status = Status.NONFINITE
        return ends

    def _is_settled(self, ends: optimality.Extremes) -> bool:
        """Whether steps at the present precision have nothing more to give."""
        if self.status == Status.RUNNING and self.gap > self._aim:
            self.status = self.settings.limit_reached(self.steps)
        needs_float64 = self.is_crawling and not self.is_exact
        return self.status != Status.RUNNING or self.gap <= self._aim or needs_float64

    def _descend(self, progress: float) -> Course[None]:
        """Solve blocks until the active gap is settled or has fallen to the share `progress`."""
        ends = self._measure()
        enough = progress * self.gap
        while not self._is_settled(ends) and self.gap > enough:
            keep = choice.worth_keeping(self.active, ends) if self.settings.shrinking else None
            if keep is not None:
                self.active.park(keep)
            yield from self._solve_block(
                choice.choose_block(self.active, ends, self._recent), ends, enough
            )
            ends = self._measure()
            self.settings.report(0, self.gap / (self._unit or 1))

    def _solve_block(
        self, places: Indices, ends: optimality.Extremes, enough: float
    ) -> Course[None]:
        active = self.active
        part = active.problem.take(places)._replace(start=active.beta[places])
        # Only differences within a group matter, and float32 resolves them best near zero.
        offsets = (ends.middle[:, None] * part.groups).sum(0)
        errors = active.errors[places] - offsets
        is_all = len(places) == len(active.members)
        # With nu-SVC the aim moves with the margin, so even the last block goes by stages.
        is_last = is_all and not self.problem.margin.any()
        floor = max(self._aim * AIM, enough * AIM if is_last else _BLOCK_PROGRESS * self.gap)
        limit = (_POLISHED_STEPS if self.is_crawling else CRAWLING_STEPS) * fitting(
            len(places), choice.BLOCK_SIZES
        )
        allowed = int(min(limit, self.settings.max_steps - self.steps))
        block = Block(part, errors, 0.0, floor, allowed, wants_matrix=self.is_crawling)
        solved: Solved = yield Request(block, self.is_exact)
        self.steps += solved.steps
        beta, new_errors = solved.beta, solved.errors
        if not np.isfinite(new_errors).all():
            self.status = Status.NONFINITE
            return
        if beta.dtype != np.float64:
            beta = _in_float64(part, beta)
        if solved.steps == limit:
            if solved.matrix is not None:
                beta, new_errors = newton.polish(solved.matrix, part, beta, new_errors)
            self.is_crawling = True
        self._watch_progress(beta - part.start, errors, new_errors)
        changed, change = active.move(places, part, beta)
        self._recent[:] = False
        self._recent[changed] = True
        if not self.is_exact or self.drift.is_float64:
            self.drift.add(changed, change)
        active.errors[places] = new_errors + offsets
        if not is_all:
            is_outside = np.ones(len(active.members), bool)
            is_outside[places] = False
            outside = Backlog(active.members[is_outside], changed, change)
            active.errors[is_outside] -= (yield from self._products([outside], self.is_exact))[0]

    def _watch_progress(self, change: Floats, before: Floats, after: Floats) -> None:
        gain = float((change * (before + after)).sum()) / 2
        self._gained += abs(gain)
        is_better = self.gap < 0.9 * self._best_gap or gain > 1e-13 * self._gained
        self._best_gap = min(self._best_gap, self.gap) if is_better else self._best_gap
        self._idle_rounds = 0 if is_better else self._idle_rounds + 1
        if self._idle_rounds >= _PATIENCE:
            self._idle_rounds = 0
            if self.is_crawling and self.is_exact:
                self.status = Status.STALLED
            self.is_crawling = True

    def _check(self) -> Course[Solution]:
        """Recompute in float64 every error that could decide the verdict, and give it.

        If the problem is still open it goes on with those variables active.
        """
        active, problem, tol = self.active, self.problem, self.settings.tol
        beta, errors = active.beta, active.errors  # all are active after a review
        floor = rounding.gap_rounding(problem, self.drift.scale, beta)
        is_known = np.zeros(len(beta), bool)
        if self.status == Status.NONFINITE:
            errors[:], is_known[:] = np.nan, True
        self.drift.begin_check(beta)
        is_cut_short = self.status in (Status.MAX_STEPS, Status.MAX_TIME)
        while not is_known.all():
            self._measure()
            limit = max(tol * self._unit, self.gap if is_cut_short else 0) - floor
            bounds = self.drift.bounds()
            doubt = rounding.in_doubt(
                errors, active.freedom, bounds, limit, probe=not is_known.any()
            )
            fresh = np.flatnonzero(doubt & ~is_known)
            if not len(fresh):
                break
            (product,) = yield from self._products([active.newcomers(fresh)], is_exact=True)
            exact = problem.target[fresh] - product
            self.drift.recomputed(fresh, exact - errors[fresh])
            errors[fresh], is_known[fresh] = exact, True
        self._measure()
        if self.status == Status.RUNNING and self.is_exact and self.gap <= 4 * floor:
            self.status = Status.ROUNDING
        # From exact errors, a small correction in float32 is rounded far less than the fit was.
        self.is_exact |= self.is_crawling or self._was_checked
        self._was_checked = True
        solution = conclude(
            problem, beta, errors, tol=tol, rounding=floor, steps=self.steps, otherwise=self.status
        )
        if solution.status == Status.RUNNING:
            active.park(is_known | (choice.pressure(active, self._measure()) >= 0))
        return solution


def _in_float64(part: DualProblem, beta: Floats) -> Floats:
    """Carry a float32 result back: exact at its bounds, with its sums restored."""
    exact = beta.astype(np.float64)
    for value in (part.start, part.lower, part.upper):
        exact = np.where(beta == value.astype(beta.dtype), value, exact)
    return make_feasible(part, exact)
