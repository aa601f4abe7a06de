"""Shrinking: only the variables that may soon move have their errors kept up to date."""

from typing import NamedTuple

import numpy as np

from jaxsmo._util.arrays import AnyArray, Floats, Indices, Mask
from jaxsmo.qp import optimality
from jaxsmo.qp.optimality import Extremes
from jaxsmo.qp.problem import DualProblem

# Variables at a bound that stay active although they do not violate: so many for each one that is
# free or violating, and at least so many in all.
_WATCHED_PER_CANDIDATE, _WATCHED = 2.0, 512
# Shrinking costs a pass over the active set, so it waits until this share of the set can go.
_WORTH_SHRINKING = 0.25


class PendingUpdate(NamedTuple):
    """Variables whose errors have missed a `change` of β at the variables in `changed`."""

    variables: Indices
    changed: Indices
    change: Floats


class ActiveSet:
    """One problem's β and errors, with compact copies for the active variables.

    The variables that are shrunk at one time remember that time, so unshrinking them needs only
    the net change of β since then. No variable is active at first: see `from_scratch`.
    """

    def __init__(self, whole: DualProblem) -> None:
        self.whole = whole
        self.all_beta: Floats = whole.start.copy()
        self._all_errors: Floats = whole.target.copy()
        # Each entry holds the variables that one block moved, and their values before it.
        self._history: list[tuple[Indices, Floats]] = []
        # Each entry holds variables that were shrunk together, and the history's length then.
        self._shrunk: list[tuple[Indices, int]] = []
        self.members: Indices = np.zeros(0, np.intp)
        self.errors: Floats = np.zeros(0)
        self._activate(self.members)

    @property
    def is_shrunk(self) -> bool:
        return bool(self._shrunk)

    def _activate(self, members: Indices) -> None:
        """Make exactly these variables active. Their errors must be current."""
        self._all_errors[self.members] = self.errors
        self.errors = self._all_errors[members]
        self.members, self.problem = members, self.whole.take(members)
        self.beta: Floats = self.all_beta[members]
        self.masks = optimality.masks(self.problem, self.beta)

    def move(self, places: Indices, part: DualProblem, beta: Floats) -> tuple[Indices, Floats]:
        """Set β at some active `places`, which form `part`; return who moved, and how far."""
        change = beta - self.beta[places]
        moved = np.flatnonzero(change)
        variables = self.members[places[moved]]
        self._history.append((variables, self.all_beta[variables]))
        self.beta[places] = self.all_beta[self.members[places]] = beta
        self.masks.up[:, places], self.masks.low[:, places] = optimality.masks(part, beta)
        return variables, change[moved]

    def violations(self, ends: Extremes) -> Floats:
        """Return how far each active variable's error is on the wrong side of its group's offset.

        That is negative for a variable that rests at a bound, and never for a free one.
        """
        is_free = optimality.is_free(self.problem, self.beta)
        means, has_free = optimality.group_means(self.problem, is_free, self.errors)
        offsets: AnyArray = np.where(has_free, means, ends.middle)
        errors = self.errors - offsets[:, None]
        violations: Floats = np.maximum(errors + self.masks.up, -errors - self.masks.low).max(0)
        return violations

    def shrink(self, ends: Extremes) -> None:
        """Keep only the free and violating variables and those nearest to it, if many would go."""
        count, violations = len(self.members), self.violations(ends)
        candidates = int(np.count_nonzero(violations >= 0))
        kept = candidates + max(int(_WATCHED_PER_CANDIDATE * candidates), _WATCHED)
        if kept > (1 - _WORTH_SHRINKING) * count:
            return
        keep = optimality.is_free(self.problem, self.beta)
        keep[np.argpartition(violations, count - kept)[count - kept :]] = True
        # Every group keeps its extremes, so that the gap stays what it is.
        keep[(self.errors + self.masks.up).argmax(1)] = True
        keep[(self.errors + self.masks.low).argmin(1)] = True
        self.shrink_to(keep)

    def shrink_to(self, keep: Mask) -> None:
        """Shrink the active variables that `keep` does not mark."""
        if not keep.all():
            self._shrunk.append((self.members[~keep], len(self._history)))
            self._activate(self.members[keep])

    def from_scratch(self, variables: Indices) -> PendingUpdate:
        """Return the update that turns these variables' targets into their errors."""
        changed = np.flatnonzero(self.all_beta)
        return PendingUpdate(variables, changed, self.all_beta[changed])

    def unshrink(self) -> list[PendingUpdate]:
        """Return the shrunk variables' updates, the oldest last. The caller must `admit` them."""
        updates, then = [], self.all_beta.copy()
        for variables, time in reversed(self._shrunk):
            while len(self._history) > time:
                moved, before = self._history.pop()
                then[moved] = before
            changed = np.flatnonzero(then != self.all_beta)
            updates.append(
                PendingUpdate(variables, changed, self.all_beta[changed] - then[changed])
            )
        self._shrunk, self._history = [], []
        return updates

    def admit(self, updates: list[PendingUpdate], products: list[Floats]) -> None:
        """Activate variables, given K[variables, changed] @ change for each update."""
        for update, product in zip(updates, products, strict=True):
            self._all_errors[update.variables] -= product
        joined = np.concatenate([self.members, *(update.variables for update in updates)])
        self._activate(np.sort(joined))
