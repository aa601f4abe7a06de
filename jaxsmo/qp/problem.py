"""The one dual problem that every model reduces to."""

from typing import Any, NamedTuple

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Indices, namespace


class DualProblem(NamedTuple):
    """Minimise ½ βᵀKβ − targetᵀβ in a box, holding each group's sum fixed.

    Variables are signed (β = yα), so K is the plain kernel matrix and every problem over the same
    rows shares it. A variable whose box is [0, 0] is left out. The decision function is
    (Σ βᵢ k(xᵢ, x) + the mean of the groups' offsets) / scale, where the scale is 1 unless
    `margin_weights` give one. A batch carries one more leading axis on every field.

    There are m variables in g groups, and g is 1 or 2. `sample` lists its rows once, or twice in
    the same order.
    """

    target: AnyArray  # (m,)
    lower: AnyArray  # (m,)
    upper: AnyArray  # (m,)
    start: AnyArray  # (m,) feasible; defines the sums
    groups: AnyArray  # (g, m) boolean membership
    sample: AnyArray  # (m,) data row; regression lists each twice
    unit: AnyArray  # () the gap is reported in units of `unit + margin_weights · offsets`
    margin_weights: AnyArray  # (g,) zero, except for nu-SVC, whose margin ρ is these · offsets

    @property
    def row_count(self) -> int:
        """Count a host problem's rows. Regression lists each twice, in two equal halves."""
        half, odd = divmod(len(self.sample), 2)
        is_twice = not odd and self.sample[0] == self.sample[half]
        is_twice = is_twice and np.array_equal(self.sample[:half], self.sample[half:])
        return half if is_twice else len(self.sample)

    def take(self, variables: Indices) -> DualProblem:
        """Return the problem restricted to some variables."""
        return self.through(lambda field: field.take(variables, axis=-1))

    def through(self, cut: Any) -> DualProblem:
        """Apply `cut` to each field whose last axis is the variables."""
        return DualProblem._make([*map(cut, self[:6]), self.unit, self.margin_weights])

    def scaled(self, factor: AnyArray) -> DualProblem:
        """Multiply C by `factor`."""
        return self._replace(
            lower=self.lower * factor, upper=self.upper * factor, start=self.start * factor
        )

    def over(self, rows: Indices) -> DualProblem:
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
        margin_weights=np.zeros((count, groups), dtype),
    )
    for place, problem in enumerate(problems):
        for whole, field in zip(batch[:6], problem, strict=False):
            whole[place, ..., : len(problem.sample)] = field
        batch.unit[place], batch.margin_weights[place] = problem[6:]
    return batch


def fill(capacity: AnyArray, total: AnyArray) -> AnyArray:
    """Spread `total` over the first variables, filling each to its capacity."""
    xp = namespace(capacity)
    after = xp.cumsum(capacity, -1)
    # A remainder left by rounding would look like a free variable and fix the intercept.
    rounding = 4 * xp.finfo(capacity.dtype).eps * total
    left = total - (after - capacity)
    return xp.where(after <= total + rounding, capacity, xp.where(left > rounding, left, 0))


def make_feasible[V: AnyArray](problem: DualProblem, beta: V, sums: AnyArray = None) -> V:
    """Return a feasible point near `beta`, changing few variables. It takes NumPy or JAX arrays.

    The groups' (g,) `sums` are by default those of the problem's start.
    """
    xp = namespace(beta)
    beta = xp.clip(beta, problem.lower, problem.upper)
    for number, members in enumerate(problem.groups):
        total = xp.where(members, problem.start, 0).sum() if sums is None else sums[number]
        # Free variables move first, then other support vectors, as they are nearest the margin.
        for turn in range(3):
            own = xp.where(members, beta, 0)
            missing = total - own.sum()
            # Rounding alone is no reason to move a variable off its bound.
            is_off = abs(missing) > 4 * np.finfo(beta.dtype).eps * abs(own).sum()
            if xp is np and not is_off:
                break
            may_move = ((beta > problem.lower) & (beta < problem.upper), beta != 0, True)[turn]
            bound = xp.where(missing > 0, problem.upper, problem.lower)
            room = xp.where(members & may_move & is_off, abs(bound - beta), 0)
            taken = fill(xp.minimum(room, abs(missing)), abs(missing))
            beta = xp.where((taken > 0) & (taken >= room), bound, beta + xp.sign(missing) * taken)
    return beta


def started_near(problem: DualProblem, beta: AnyArray, sums: AnyArray = None) -> DualProblem:
    """Move the start near `beta`, which may be a scaled solution of another problem."""
    # Scaling rounds, and a variable that it leaves just inside its bound would count as free.
    rounding = max(1e-12, 16 * float(np.finfo(beta.dtype).eps)) * abs(beta)
    for bound in (problem.lower, problem.upper):
        beta = namespace(beta).where(abs(beta - bound) <= rounding, bound, beta)
    return problem._replace(start=make_feasible(problem, beta, sums))


def in_float64(part: DualProblem, beta: Floats) -> Floats:
    """Carry a float32 result back: exact at its bounds, with its sums restored."""
    exact = beta.astype(np.float64)
    for value in (part.start, part.lower, part.upper):
        exact = np.where(beta == value.astype(beta.dtype), value, exact)
    return make_feasible(part, exact)
