"""The one dual problem that every model reduces to."""

from typing import Any, NamedTuple

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Indices


class DualProblem(NamedTuple):
    """Minimise ½ βᵀKβ − targetᵀβ in a box, holding each group's sum fixed.

    Variables are signed (β = yα), so K is the plain kernel matrix and every problem over the same
    rows shares it. A variable whose box is [0, 0] is left out. The decision function is
    (Σ βᵢ k(xᵢ, x) + the mean of the groups' offsets) / scale, where the scale is 1 unless
    `margin` gives one. A batch carries one more leading axis on every field.
    """

    target: AnyArray  # (m,)
    lower: AnyArray  # (m,)
    upper: AnyArray  # (m,)
    start: AnyArray  # (m,) feasible; defines the sums
    groups: AnyArray  # (g, m) boolean membership
    sample: AnyArray  # (m,) data row; regression lists each twice
    unit: AnyArray  # () the gap is reported in units of `unit + margin · offsets`
    margin: AnyArray  # (g,) zero, except where the offsets set the scale (nu-SVC)

    def take(self, variables: Indices) -> "DualProblem":
        """Return the problem restricted to some variables."""
        return self.through(lambda field: field.take(variables, axis=-1))

    def through(self, cut: Any) -> "DualProblem":
        """Apply `cut` to each field whose last axis is the variables."""
        return DualProblem._make([*map(cut, self[:6]), self.unit, self.margin])

    def scaled(self, factor: AnyArray) -> "DualProblem":
        """Multiply C by `factor`."""
        return self._replace(
            lower=self.lower * factor, upper=self.upper * factor, start=self.start * factor
        )

    def over(self, rows: Indices) -> "DualProblem":
        """Renumber the samples: what was row i is now `rows[i]`."""
        return self._replace(sample=rows[self.sample])


def stack(problems: list[DualProblem], count: int, size: int, dtype: type) -> DualProblem:
    """Batch host problems, padded with left-out variables and empty problems to (count, size)."""
    groups = len(problems[0].groups)
    batch = DualProblem(
        **{name: np.zeros((count, size), dtype) for name in DualProblem._fields[:4]},
        groups=np.zeros((count, groups, size), bool),
        sample=np.zeros((count, size), np.int32),
        unit=np.ones(count, dtype),
        margin=np.zeros((count, groups), dtype),
    )
    for lane, problem in enumerate(problems):
        length = len(problem.target)
        for whole, field in zip(batch[:6], problem[:6], strict=True):
            whole[lane, ..., :length] = field
        batch.unit[lane], batch.margin[lane] = problem.unit, problem.margin
    return batch


def make_feasible(problem: DualProblem, beta: Floats) -> Floats:
    """Return a feasible point near `beta`, changing as few variables as possible."""
    beta = np.clip(beta, problem.lower, problem.upper)
    for members in problem.groups:
        missing = problem.start[members].sum() - beta[members].sum()
        if abs(missing) <= np.finfo(float).eps * np.abs(beta[members]).sum():
            continue
        bound = problem.upper if missing > 0 else problem.lower
        room = np.where(members, np.minimum(np.abs(bound - beta), abs(missing)), 0)
        # Free variables first, then other support vectors: they are nearest the margin.
        is_free = (beta > problem.lower) & (beta < problem.upper)
        order = np.argsort(-(is_free.astype(int) + (beta != 0)), kind="stable")
        taken = np.clip(abs(missing) - (np.cumsum(room[order]) - room[order]), 0, room[order])
        moved = beta[order] + np.sign(missing) * taken
        beta[order] = np.where(taken >= np.abs(bound - beta)[order], bound[order], moved)
    return beta


def started_near(problem: DualProblem, beta: Floats) -> DualProblem:
    """Move the start near `beta`, which may be a scaled solution of another problem."""
    for bound in (problem.lower, problem.upper):  # undo the rounding of the scaling
        beta = np.where(np.abs(beta - bound) <= 1e-12 * np.abs(beta), bound, beta)
    return problem._replace(start=make_feasible(problem, beta))


def in_float64(part: DualProblem, beta: Floats) -> Floats:
    """Carry a float32 result back: exact at its bounds, with its sums restored."""
    exact = beta.astype(np.float64)
    for value in (part.start, part.lower, part.upper):
        exact = np.where(beta == value.astype(beta.dtype), value, exact)
    return make_feasible(part, exact)
