"""Fits many candidates on many folds, in batches. All model selection goes through here.

A fit that a batch refuses, or does not bring to a verified optimum, is done again by itself. It
then raises or warns exactly as `fit` does, and spoils no other. Any other error ends the search.
"""

import itertools
import sys
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.base import clone
from tqdm import tqdm

from jaxsmo._util.arrays import Indices, row_count
from jaxsmo._util.threads import Pool
from jaxsmo.estimators.inputs import wants_probability
from jaxsmo.estimators.predictor import Scored
from jaxsmo.runtime.backend import HOST, Backend
from jaxsmo.search.batches import Batch, PosedFit, Poser, backend_for, batches
from jaxsmo.search.candidates import Candidate, grouped
from jaxsmo.search.failures import is_a_fits_own, is_out_of_memory
from jaxsmo.search.folds import Fold, take, take_params, take_rows
from jaxsmo.search.linear import fit_paths
from jaxsmo.search.steps import FoldTables
from jaxsmo.search.tables import Table

# So many folds are posed at a time: they fill the device's calls, and posing overlaps solving.
_FOLDS = 256
# A batch keeps a box, a solution, errors and values for each problem and row of the table.
_BYTES_PER_ROW = 128
# A thread solves one batch while the next waits for it.
_BATCHES_PER_THREAD = 2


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


class _Singles(NamedTuple):
    """Fits that take no part in a batch, and the `error` that kept them out of one, if any did."""

    fits: list[tuple[Candidate, int, Fold]]
    error: Exception | None = None


class _Paths(NamedTuple):
    """Linear candidates on the numbered folds that share a table."""

    table: Table
    candidates: list[Candidate]
    folds: list[tuple[int, Fold]]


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
        # There is a pool for each number of threads. All devices that take one thread share it,
        # because programs that span devices must start in the same order on each.
        pools: dict[int, Pool] = {}
        device, explained = jax.default_device.value, set()
        running: deque[tuple[Batch, Future[None]]] = deque()

        def solve(batch: Batch, threads: int) -> None:
            with jax.default_device(device):  # a new thread does not inherit it
                batch.solve(threads)

        with ExitStack() as stack:
            for work in self._plan(folds):
                if isinstance(work, _Singles):
                    yield from self._fit_each(work)
                    continue
                if isinstance(work, _Paths):
                    yield from self._fit_paths(work)
                    continue
                if self.verbose and work.sharing not in explained:
                    explained.add(work.sharing)
                    tqdm.write(f"SMO: solving fits {work.sharing.value}", sys.stderr)
                threads = work.source.backend.search_threads
                if threads not in pools:
                    pools[threads] = stack.enter_context(Pool(threads))
                running.append((work, pools[threads].submit(solve, work, threads)))
                while len(running) >= _BATCHES_PER_THREAD * threads:
                    yield from self._collect(*running.popleft())
            while running:
                yield from self._collect(*running.popleft())

    def _plan(self, folds: Iterable[Fold]) -> Iterator[Batch | _Singles | _Paths]:
        groups = grouped(self.candidates, lambda c: c.table_key if c.is_batched else None)
        numbered = enumerate(folds)
        tables = [FoldTables(group[0], self.X, self.params) for group in groups]
        while some := list(itertools.islice(numbered, _FOLDS)):
            for group, own in zip(groups, tables, strict=True):
                if not group[0].is_batched:
                    yield _singles(group, some)
                    continue
                needs = [self._needs_model(candidate) for candidate in group]
                for sharers in own.sharers(some, [] if any(needs) else group):
                    fold = sharers[0][1]
                    scored = fold.test[:0] if all(needs) else np.concatenate(self._scored(fold))
                    try:
                        table = own.table(fold, scored)
                    except Exception as error:
                        yield _singles(group, sharers, error)
                        continue
                    if group[0].is_linear:
                        yield _Paths(table, group, sharers)
                    else:
                        yield from self._batches(table, group, sharers)

    def _needs_model(self, candidate: Candidate) -> bool:
        return self.needs_model or candidate.is_linear or wants_probability(candidate.model)

    def _scored(self, fold: Fold) -> tuple[Indices, ...]:
        return (fold.test, fold.train) if self.scores_train else (fold.test,)

    def _batches(
        self, table: Table, group: list[Candidate], folds: list[tuple[int, Fold]]
    ) -> Iterator[Batch | _Singles]:
        """Pose the fits, and cut them so that the batches in progress fit the budget together."""
        by_kernel = grouped(group, lambda candidate: candidate.kernel_key)
        # Grids tend to ascend in gamma and so in work, and the longest batch should start first.
        for alike in reversed(by_kernel):
            poser, backend = Poser(table, self.scores_train, len(folds)), None
            budget = HOST.cache_bytes(alike[0].model.cache_size) / _BATCHES_PER_THREAD
            room = budget / (_BYTES_PER_ROW * len(table.weight))
            fits: list[PosedFit] = []
            problems = 0
            for (number, fold), candidate in itertools.product(folds, alike):
                try:
                    fit = poser.pose(candidate, number, fold, self._needs_model(candidate))
                    backend = backend or backend_for(table, fit, len(alike), len(folds))
                except Exception as error:
                    yield _Singles([(candidate, number, fold)], error)
                    continue
                fits.append(fit)
                problems += len(fit.point.problems)
                if problems * backend.search_threads >= room:
                    yield from _batched(table, fits, len(by_kernel), backend)
                    fits, problems = [], 0
            if backend and fits:
                yield from _batched(table, fits, len(by_kernel), backend)

    def _collect(self, batch: Batch, future: Future[None]) -> Iterator[Trial]:
        error = future.exception()
        if error is not None and not is_a_fits_own(error, batch.fits[0].candidate):
            raise error
        seconds = batch.seconds / len(batch.fits)
        for fit in batch.fits:
            fold = fit.fold
            if error is not None or not fit.is_solved:
                yield self._fit(fit.candidate, fit.number, fold)
                continue
            if fit.needs_model:
                model = fit.adopt(batch.table, batch.source)
                parts = self._parts(model, fold)
            else:
                model, scores, edge = fit.model, fit.scores(), len(fold.test)
                if not np.isfinite(scores).all():
                    yield self._fit(fit.candidate, fit.number, fold)
                    continue
                y = None if fold.y is None else np.asarray(fold.y)
                parts = tuple(
                    Part(Scored(values), None if y is None else y[rows], rows)
                    for rows, values in zip(
                        self._scored(fold), (scores[:edge], scores[edge:]), strict=False
                    )
                )
            yield Trial(fit.candidate.number, fit.number, seconds, model, parts)

    def _fit_paths(self, paths: _Paths) -> Iterator[Trial]:
        for number, fold in paths.folds:
            parts = None
            for candidate, model, seconds in fit_paths(paths.table, paths.candidates, fold):
                if model is None:
                    yield self._fit(candidate, number, fold)
                    continue
                parts = parts or self._parts(model, fold)
                yield Trial(candidate.number, number, seconds, model, parts)

    def _parts(self, estimator: Any, fold: Fold) -> tuple[Part, ...]:
        return tuple(
            Part(take_rows(estimator, self.X, rows, fold.train), take(fold.y, rows), rows)
            for rows in self._scored(fold)
        )

    def _fit_each(self, singles: _Singles) -> Iterator[Trial]:
        """Fit one by one, and raise the shared work's error unless it is some fit's own."""
        error = singles.error
        is_explained = error is None or is_a_fits_own(error, singles.fits[0][0])
        # Input of the wrong type is refused with a `TypeError`, which a fit must then repeat.
        if error is not None and not (is_explained or isinstance(error, TypeError)):
            raise error
        for fit in singles.fits:
            trial = self._fit(*fit)
            is_explained |= isinstance(trial.error, TypeError)
            yield trial
        if error is not None and not is_explained:
            raise error

    def _fit(self, candidate: Candidate, number: int, fold: Fold) -> Trial:
        began, model = time.perf_counter(), clone(candidate.estimator)
        data = take_rows(model, self.X, fold.train, fold.train), take(fold.y, fold.train)
        try:
            model.fit(*data, **take_params(self.params, fold.train, row_count(self.X)))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return Trial(candidate.number, number, time.perf_counter() - began, error=error)
        seconds = time.perf_counter() - began
        return Trial(candidate.number, number, seconds, model, self._parts(model, fold))


def _singles(
    candidates: list[Candidate], folds: list[tuple[int, Fold]], error: Exception | None = None
) -> _Singles:
    return _Singles([(candidate, *fold) for fold in folds for candidate in candidates], error)


def _batched(
    table: Table, fits: list[PosedFit], kernel_count: int, backend: Backend
) -> Iterator[Batch | _Singles]:
    try:
        found = batches(table, fits, kernel_count, backend)
    except Exception as error:
        yield _Singles([(fit.candidate, fit.number, fit.fold) for fit in fits], error)
        return
    yield from found
    for group in [] if found else grouped(fits, lambda fit: id(fit.scaling)):
        assert group[0].scaling is not None
        scaled = [replace(fit, scaling=None) for fit in group]
        yield from _batched(table.scaled(group[0].scaling), scaled, 1, backend)
