"""Chooses some rows as vectors, and moves them until their weighted sum gives the examples' scores.

This is variable projection: each step solves for the weights on a batch, and Adam moves the
vectors down the error that remains.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import optax

from jaxsmo._util.arrays import AnyArray, Floats, Indices, Matrix, rounded_up, row_squares
from jaxsmo.kernels import Kernel
from jaxsmo.models.compression import programs
from jaxsmo.models.compression.examples import Examples
from jaxsmo.models.compression.space import Space
from jaxsmo.runtime.backend import Backend
from jaxsmo.runtime.programs import hold_programs

# The steps come in so many rounds, each of which ends with a model to judge.
ROUNDS = 4
# A batch has so many rows, and more for each vector so that the weights cannot interpolate it.
_BASE_ROWS, _ROWS_PER_VECTOR = 2048, 4
# The first steps move a vector by this share of the usual distance to its nearest neighbour.
_RATE = 0.5
# A model's weights are solved on so many batches.
_FINAL_BATCHES = 24
# A step holds about so many arrays of the size of its kernel values, its rows or its vectors.
_COPIES = 8


class Reduced(NamedTuple):
    """m vectors, sorted by group, with their weights."""

    vectors: Matrix  # (m, d)
    dual_coef: Floats  # (outputs, m), or (classes − 1, m) in one-vs-one
    sizes: Indices  # (g,) vectors in each group


def _shares(count: int, demands: Floats, limits: Indices) -> Indices:
    """Deal `count` vectors to the groups: one each, and then in proportion to their demands."""
    sizes = np.minimum(limits, 1)
    queue = [(-demands[group] / 2, group) for group in np.flatnonzero(limits > 1)]
    heapq.heapify(queue)
    for _ in range(min(count, limits.sum()) - sizes.sum()):
        group = heapq.heappop(queue)[1]
        sizes[group] += 1
        if sizes[group] < limits[group]:
            heapq.heappush(queue, (-demands[group] / (sizes[group] + 1), group))
    return sizes


def _spacing(points: Floats) -> float:
    """Return the median distance from a point to the nearest that differs, or else infinity."""
    squares = row_squares(points)
    sizes = squares[:, None] + squares
    distances = sizes - 2 * points @ points.T
    return float(np.median(np.where(distances > 1e-12 * sizes, distances, np.inf).min(1)) ** 0.5)


class Learner:
    """One attempt with at most `count` vectors. Sparse ones are cut to `entries` non-zeros."""

    def __init__(
        self,
        kernel: Kernel,
        examples: Examples,
        count: int,
        demands: Floats,
        entries: int,
        backend: Backend,
        generator: np.random.Generator,
    ) -> None:
        self._examples, self._backend, self._generator = examples, backend, generator
        self._programs, self._entries = hold_programs(kernel), entries
        self._sizes = _shares(count, demands, np.array([*map(len, examples.members)]))
        groups, places = len(self._sizes), int(self._sizes.max())
        self._is_used = np.arange(places) < self._sizes[:, None]
        self._layout = programs.Layout(kernel.astype(np.float64), examples.sides, self._is_used)
        self._batch_size = rounded_up(_BASE_ROWS // groups + _ROWS_PER_VECTOR * places, 8)
        self._space = Space(kernel, examples.X, groups * places)
        self._refuse_if_too_large()

    def _refuse_if_too_large(self) -> None:
        rows, vectors = len(self._sizes) * self._batch_size, self._is_used.size
        held = vectors if self._space.keeps_rows_sparse else vectors + rows
        needed = _COPIES * 8 * (rows * vectors + held * self._space.width)
        if needed > self._backend.memory():
            raise ValueError(
                f"Learning {self._sizes.sum():,} vectors of {self._space.width:,} columns needs "
                f"about {needed / 2**30:.1f} GiB, and the device has "
                f"{self._backend.memory() / 2**30:.1f} GiB. Ask for fewer vectors."
            )

    def _batch(self, vectors: AnyArray) -> tuple[programs.Batch, Matrix]:
        """Draw a batch. Return it, and its rows in the vectors' columns."""
        X, *rest = self._examples.draw(self._batch_size, self._generator)
        if not self._space.keeps_rows_sparse:
            return programs.Batch(rows := self._space.points(X), *rest), rows
        # The columns that are left out still count in the rows' norms.
        rows = self._space.narrowed(X)
        dots = programs.Dots(rows @ np.asarray(vectors).T, row_squares(X))
        return programs.Batch(dots, *rest), rows

    def _gradient_terms(self, vectors: AnyArray) -> list[AnyArray]:
        batch, rows = self._batch(vectors)
        # Waiting here keeps batches from piling up, and lets Ctrl-C through.
        vectors.block_until_ready()
        direct, by_dots = self._backend.run(programs.gradients, self._layout, vectors, batch)
        return [direct] if by_dots is None else [direct, (rows.T @ np.asarray(by_dots)).T]

    def _start(self) -> Floats:
        """Return examples as the vectors, each with the chance that it has in a batch."""
        examples, chosen = self._examples, []
        for rows, size in zip(examples.members, self._sizes, strict=True):
            waits = self._generator.exponential(size=len(rows)) / examples.chances[rows]
            chosen.append(rows[waits.argsort()[:size]])
        vectors = np.zeros((self._is_used.size, self._space.width))
        vectors[self._is_used.ravel()] = self._space.points(examples.X[np.concatenate(chosen)])
        return vectors

    def _reduced(self, vectors: Floats) -> Reduced | None:
        """Solve for the vectors' weights. Return `None` if anything has overflowed."""
        examples = self._examples
        matrices: AnyArray = 0.0
        right: AnyArray = 0.0
        for _ in range(_FINAL_BATCHES):
            batch = self._batch(vectors)[0]
            part = self._backend.run(programs.normal_equations, self._layout, vectors, batch)
            matrices, right = matrices + np.asarray(part[0]), right + np.asarray(part[1])
        if not all(np.isfinite(array).all() for array in (vectors, matrices, right)):
            return None
        weights, is_used = programs.solve(matrices, right), self._is_used
        if len(is_used) == 1:
            dual_coef = (weights[0] * examples.units).T
        else:
            by_place = np.zeros((len(is_used) - 1, *is_used.shape))
            by_place[examples.places, examples.sides] = weights.reshape(len(weights), 2, -1)
            dual_coef = by_place[:, is_used]
        return Reduced(self._space.rows(vectors[is_used.ravel()]), dual_coef, self._sizes)

    def _is_kept(self, vectors: Floats, spreads: Floats) -> np.ndarray:
        """Mark the `entries` values that add most to the dot products with the rows."""
        effects = np.abs(vectors) * spreads
        effects[:, spreads == 0] = np.where(vectors[:, spreads == 0], np.inf, 0)
        is_kept = np.zeros(effects.shape, bool)
        is_kept.flat[np.argpartition(-effects, self._entries, axis=None)[: self._entries]] = True
        return is_kept

    def models(self, steps: int) -> Iterator[Reduced | None]:
        """Yield the model at the start, and then after each round of the `steps`."""
        backend, vectors = self._backend, self._start()
        yield self._reduced(vectors)
        spreads = self._space.spreads(self._examples.X)
        extent = float(np.linalg.norm(spreads))
        if not (steps and extent):
            return
        spacing = min(_spacing(vectors[self._is_used.ravel()]), extent)
        strides = np.outer(self._is_used, spreads * (spacing / extent))
        with backend.scope():
            rates = np.asarray(optax.cosine_decay_schedule(_RATE, steps)(np.arange(steps)))
            state = programs.OPTIMIZER.init(vectors)
        must_prune = self._space.is_sparse and self._entries < np.count_nonzero(strides)
        for some in np.array_split(rates, min(ROUNDS, steps)):
            moved: AnyArray
            moved, placed = backend.put((vectors, strides))
            for rate in some:
                terms = self._gradient_terms(moved)
                moved, state = backend.run(
                    programs.move, self._layout.kernel, moved, state, terms, placed, rate
                )
            vectors = np.asarray(moved)
            if must_prune:
                is_kept, must_prune = self._is_kept(vectors, spreads), False
                vectors, strides = vectors * is_kept, strides * is_kept
            yield self._reduced(vectors)
