"""Fits many candidates on many folds, in batches. All model selection goes through here.

A fit that a batch does not bring to a verified optimum, for whatever reason, is done again by
itself. It then raises or warns exactly as `fit` does, and spoils no other.
"""

import itertools
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.base import clone
from tqdm import tqdm

from jaxsmo.arrays import Indices, row_count
from jaxsmo.backend import Backend
from jaxsmo.estimators.base import Scored
from jaxsmo.estimators.inputs import wants_probability
from jaxsmo.search.candidates import Candidate, grouped
from jaxsmo.search.families import Batch, Crew, Job, Poser, batches
from jaxsmo.search.folds import Fold, take, take_params, take_rows
from jaxsmo.search.tables import Table, TransformedTable
from jaxsmo.threads import SPARE_THREADS, Pool

# Folds posed at a time: enough to fill the device's calls, few enough to overlap with them.
_FOLDS = 256
# What a batch keeps for each problem and row of the table: its box, solution, errors and values.
_BYTES_PER_ROW = 128


class Part(NamedTuple):
    """Some rows of the data, as the trial's model takes them."""

    X: Any
    y: Any
    rows: Indices


class Trial(NamedTuple):
    """The outcome of one fit: a `model` and its parts, or else the `error` that it raised."""

    candidate: int
    fold: int
    seconds: float
    model: Any = None
    parts: tuple[Part, ...] = ()  # the test rows, then the training rows if they are scored
    error: Exception | None = None


class _Single(NamedTuple):
    """A fit that takes no part in a batch."""

    candidate: Candidate
    number: int
    fold: Fold


@dataclass
class Trials:
    """Fits `candidates` on X with the parameters `params` of their `fit`.

    Unless `needs_model`, a trial's model may be good only for predicting that trial's parts, whose
    scores come from the batch.
    """

    candidates: list[Candidate]
    X: Any
    params: dict[str, Any]
    needs_model: bool
    scores_train: bool = False
    verbose: int = 0

    def run(self, folds: Iterable[Fold], count: int) -> Generator[Trial]:
        """Yield a trial for every candidate and fold, in no set order. `count` sizes the bar.

        Closing the generator stops the work in progress.
        """
        with closing(self._run(folds)) as trials:
            total = count * len(self.candidates)
            yield from tqdm(trials, "SMO", total, unit="fit") if self.verbose else trials

    def _run(self, folds: Iterable[Fold]) -> Generator[Trial]:
        """Pose and score in this thread, while others solve."""
        models = [candidate.model for candidate in self.candidates if candidate.is_batched]
        workers = min((Backend.available(model.device).workers for model in models), default=1)
        threads = workers + SPARE_THREADS * (workers > 1)
        if any(model.n_devices != 1 for model in models):
            threads = 1  # programs that span devices must start in the same order on each
        pool, crew = Pool(threads), Crew(threads)
        device = jax.default_device.value
        running: deque[tuple[Batch, Future[None]]] = deque()

        def solve(batch: Batch) -> None:
            with jax.default_device(device):  # a new thread does not inherit it
                batch.solve(crew)

        try:
            for work in self._plan(folds, in_flight=2 * threads):
                if isinstance(work, _Single):
                    yield self._fit(*work)
                    continue
                running.append((work, pool.submit(solve, work)))
                if len(running) == 2 * threads:
                    yield from self._collect(*running.popleft())
            while running:
                yield from self._collect(*running.popleft())
        finally:
            crew.stop.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _plan(self, folds: Iterable[Fold], in_flight: int) -> Iterator[Batch | _Single]:
        groups = grouped(self.candidates, lambda c: c.table_key if c.is_batched else None)
        numbered = enumerate(folds)
        tables: dict[int, Table | None] = {}
        while some := list(itertools.islice(numbered, _FOLDS)):
            for place, group in enumerate(groups):
                if group[0].is_batched and group[0].estimator is not group[0].model:
                    for number, fold in some:
                        table = self._table(group, fold)
                        yield from self._batches(table, group, [(number, fold)], in_flight)
                else:
                    if place not in tables:
                        tables[place] = self._table(group, None)
                    yield from self._batches(tables[place], group, some, in_flight)

    def _needs_model(self, candidate: Candidate) -> bool:
        return self.needs_model or wants_probability(candidate.model)

    def _scored(self, fold: Fold) -> tuple[Indices, ...]:
        return (fold.test, fold.train) if self.scores_train else (fold.test,)

    def _table(self, group: list[Candidate], fold: Fold | None) -> Table | None:
        """Return the rows of a group's models, for one fold if they end a pipeline."""
        if not group[0].is_batched:
            return None
        try:
            if fold is None:
                return Table(group[0].model, self.X, **self.params)
            scored = np.concatenate(self._scored(fold))
            scored = scored[:0] if all(map(self._needs_model, group)) else scored
            return TransformedTable(group[0].estimator, self.X, fold, self.params, scored)
        except Exception:
            return None

    def _batches(
        self,
        table: Table | None,
        group: list[Candidate],
        folds: list[tuple[int, Fold]],
        in_flight: int,
    ) -> Iterator[Batch | _Single]:
        """Pose the jobs, and cut them so that `in_flight` batches fit the budget together."""
        if table is None:
            yield from (_Single(candidate, *fold) for fold in folds for candidate in group)
            return
        families = grouped(group, lambda candidate: candidate.family_key)
        # Grids tend to ascend in gamma and so in work, and the longest batch should start first.
        for family in reversed(families):
            poser, model = Poser(table, self.scores_train), family[0].model
            budget = Backend.named("cpu").cache_bytes(model.cache_size) / in_flight
            room = budget / (_BYTES_PER_ROW * len(table.weight))
            jobs: list[Job] = []
            problems = 0
            for (number, fold), candidate in itertools.product(folds, family):
                try:
                    jobs.append(poser.job(candidate, number, fold, self._needs_model(candidate)))
                except Exception:
                    yield _Single(candidate, number, fold)
                    continue
                problems += len(jobs[-1].rung.problems)
                if problems >= room:
                    yield from _seal(table, jobs, len(families))
                    jobs, problems = [], 0
            yield from _seal(table, jobs, len(families))

    def _collect(self, batch: Batch, future: Future[None]) -> Iterator[Trial]:
        has_failed = future.exception() is not None
        seconds = batch.seconds / len(batch.jobs)
        for job in batch.jobs:
            fold = job.fold
            if has_failed or not job.is_solved:
                yield self._fit(job.candidate, job.number, fold)
                continue
            if job.needs_model:
                model = job.adopt(batch.table, batch.source)
                parts = self._parts(model, fold)
            else:
                model, scores, edge = job.model, job.scores(), len(fold.test)
                if not np.isfinite(scores).all():
                    yield self._fit(job.candidate, job.number, fold)
                    continue
                y = None if fold.y is None else np.asarray(fold.y)
                parts = tuple(
                    Part(Scored(values), None if y is None else y[rows], rows)
                    for rows, values in zip(
                        self._scored(fold), (scores[:edge], scores[edge:]), strict=False
                    )
                )
            yield Trial(job.candidate.number, job.number, seconds, model, parts)

    def _parts(self, estimator: Any, fold: Fold) -> tuple[Part, ...]:
        return tuple(
            Part(take_rows(estimator, self.X, rows, fold.train), take(fold.y, rows), rows)
            for rows in self._scored(fold)
        )

    def _fit(self, candidate: Candidate, number: int, fold: Fold) -> Trial:
        began, model = time.perf_counter(), clone(candidate.estimator)
        data = take_rows(model, self.X, fold.train, fold.train), take(fold.y, fold.train)
        try:
            model.fit(*data, **take_params(self.params, fold.train, row_count(self.X)))
        except Exception as error:
            return Trial(candidate.number, number, time.perf_counter() - began, error=error)
        seconds = time.perf_counter() - began
        return Trial(candidate.number, number, seconds, model, self._parts(model, fold))


def _seal(table: Table, jobs: list[Job], families: int) -> list[Batch] | list[_Single]:
    try:
        return batches(table, jobs, families) if jobs else []
    except Exception:
        return [_Single(job.candidate, job.number, job.fold) for job in jobs]
