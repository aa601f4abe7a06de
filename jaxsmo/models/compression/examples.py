"""Rows with the original model's scores, from which compression draws its batches.

Rows and vectors come in g groups, and each least-squares problem takes those of its `sides`.
One-vs-one has a group for each class and a problem for each pair, as the original does. Any other
model has one group, and one problem with a column for each output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxsmo._util.arrays import AnyArray, Floats, Indices, Matrix, as_dense, is_sparse, row_squares
from jaxsmo.models import multiclass
from jaxsmo.models.expansion import Expansion

# The original scores at most so many rows. More change the result little.
MOST_ROWS = 1 << 15
# It also scores this many blends, without which the vectors would overfit a small table.
_BLENDS = 1 << 15
# Wide rows get fewer blends, which hold about this many values.
_BLEND_VALUES = 1 << 25
# A row is blended with the nearest of so many others, which keeps the blend where rows occur.
_PARTNERS = 256
# An error counts half as much where the scores are this far from changing the prediction.
_NEAR = 0.5
# Scores with no margin to set their scale count as near for this share of the rows.
_NEAR_SHARE = 0.2


class Goal(NamedTuple):
    """What matters in a model's (n, p) scores."""

    # How far each row's scores may move before its prediction changes. A regression has none.
    clearance: Callable[[Floats], Floats] | None = None
    has_margin: bool = True  # whether the scores are in units of the margin
    groups: int = 1


def sides_of(groups: int) -> tuple[Indices, Indices]:
    """Return each problem's groups, and its row of `dual_coef_` for each of those."""
    if groups == 1:
        return np.zeros((1, 1), np.intp), np.zeros((1, 1), np.intp)
    first, second = multiclass.class_pairs(groups)
    return np.stack([first, second], 1), np.stack([second - 1, first], 1)


def _stacked(parts: list[Matrix]) -> Matrix:
    return sparse.vstack(parts, format="csr") if is_sparse(parts[0]) else np.concatenate(parts)


def _blends(X: Matrix, count: int, generator: np.random.Generator) -> Matrix:
    """Return about `count` points between nearby rows.

    The rows that a model was trained on keep clear of its boundary, and these points do not. Half
    lie on the line between two rows. The others take each column from one of the two, which keeps
    their norms like those of real rows in many columns.
    """
    if is_sparse(X) and X.shape[1] > X.nnz > 0:  # SciPy's products allocate by the width.
        used, places = np.unique(X.indices, return_inverse=True)
        narrow = sparse.csr_array((X.data, places, X.indptr), shape=(X.shape[0], len(used)))
        found = _blends(narrow, count, generator)
        entries = found.data, used[found.indices], found.indptr
        return sparse.csr_array(entries, shape=(found.shape[0], X.shape[1]))
    size, squares, parts = min(_PARTNERS, X.shape[0]), row_squares(X), []
    for number in range(-(-count // _PARTNERS)):
        own = generator.integers(X.shape[0], size=_PARTNERS)
        others = generator.choice(X.shape[0], size, replace=False)
        rows, partners = X[own], X[others]
        dots = rows @ partners.T
        distances = squares[others] - 2 * as_dense(dots)
        distances[own[:, None] == others] = np.inf
        changes = partners[distances.argmin(1)] - rows
        shares: AnyArray = generator.random((_PARTNERS, 1))
        values = changes
        if is_sparse(X):
            values, shares = changes.data, shares.repeat(np.diff(changes.indptr))
        values *= generator.random(values.shape) < shares if number % 2 else shares
        parts.append(rows + changes)
    blends = _stacked(parts)
    if is_sparse(blends):
        blends.sum_duplicates()  # This also sorts each row, as a prediction expects.
    return blends


@dataclass
class Examples:
    """n rows with o targets each: the original's scores less its intercepts."""

    X: Matrix
    targets: Floats  # (n, o), in one-vs-one for the pairs of the row's class
    weights: Floats  # (n, o), or (n, 1) if a row's targets count alike
    members: list[Indices]  # the rows of each group
    units: Floats  # (o,) by which the targets were divided

    @classmethod
    def of(
        cls,
        original: Expansion,
        goal: Goal,
        X: Matrix,
        device: str | None,
        generator: np.random.Generator,
    ) -> Examples:
        """Score the rows of X, and blends of them."""
        count = min(_BLENDS, 1 + _BLEND_VALUES * X.shape[0] // max(X.size, 1))
        X = _stacked([X, _blends(X, count, generator)])
        if goal.groups > 1:
            return cls._by_pairs(original, goal.groups, X, device)
        scores = original.apply(X, device)
        weights, units = np.ones((len(scores), 1)), np.ones(scores.shape[1])
        if goal.clearance is None:
            units = np.where(np.ptp(scores, axis=0) > 0, scores.std(0), 1.0)
        else:
            clearance = goal.clearance(scores)[:, None]
            near = _NEAR if goal.has_margin else float(np.quantile(clearance, _NEAR_SHARE))
            weights = _importance(clearance, near) if near else weights
        return cls(
            X, (scores - original.intercept) / units, weights, [np.arange(len(scores))], units
        )

    @classmethod
    def _by_pairs(
        cls, original: Expansion, classes: int, X: Matrix, device: str | None
    ) -> Examples:
        pairs = np.stack([multiclass.pairs_of(label, classes) for label in range(classes)])

        def own_pairs(scores: Floats) -> Floats:
            winners = multiclass.count_votes(scores > 0, classes).argmax(1)
            return np.column_stack([winners, np.take_along_axis(scores, pairs[winners], 1)])

        found = original.apply(X, device, own_pairs)
        winners, scores = found[:, 0].astype(np.intp), found[:, 1:]
        members = [np.flatnonzero(winners == label) for label in range(classes)]
        targets = scores - original.intercept[pairs[winners]]
        return cls(X, targets, _importance(scores, _NEAR), members, np.ones(classes - 1))

    def __post_init__(self) -> None:
        # A row is drawn in proportion to its largest weight.
        self.chances = self.weights.max(1)
        self._totals = [self.chances[rows].cumsum() for rows in self.members]
        self.sides, self.places = sides_of(len(self.members))

    def draw(self, size: int, generator: np.random.Generator) -> tuple[Matrix, Floats, Floats]:
        """Return `size` rows of each group, and each problem's targets and weights on its own.

        The shapes are (g × size, d), (problems, sides × size, columns) and that with one column.
        """
        index = np.zeros((len(self.members), size), np.intp)
        masses = np.zeros((len(index), 1, 1))
        for group, (rows, totals) in enumerate(zip(self.members, self._totals, strict=True)):
            if len(rows):
                # One draw from each of equal intervals varies less than independent draws do.
                marks = (np.arange(size) + generator.random(size)) * (totals[-1] / size)
                index[group], masses[group] = rows[totals[:-1].searchsorted(marks)], totals[-1]
        targets = self.targets[index]
        weights = self.weights[index] * masses / self.chances[index][..., None]
        if len(index) > 1:
            targets, weights = (
                values[self.sides, :, self.places].reshape(len(self.sides), -1, 1)
                for values in (targets, weights)
            )
        return self.X[index.ravel()], targets, weights


def _importance(clearance: Floats, near: float) -> Floats:
    return np.asarray(1 / (1 + (clearance / near) ** 2))
