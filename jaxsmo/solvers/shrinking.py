"""Shrinking: which variables of a problem have their errors kept up to date."""

from typing import NamedTuple

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Mask
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem

# Cohorts that have missed this share of β start from nothing, together, in one efficient product.
_NEARLY_ALL = 0.75


class Backlog(NamedTuple):
    """Variables whose errors have missed some changes of β."""

    variables: Indices
    changed: Indices
    change: Floats


class ActiveSet:
    """One problem's β and errors, with compact copies for the active variables.

    The others are parked in cohorts. A cohort remembers when it left, so it catches up with just
    the net change since then. None is active at first: see `newcomers`.
    """

    def __init__(self, whole: DualProblem) -> None:
        self.whole = whole
        self.all_beta: Floats = whole.start.copy()
        self._all_errors: Floats = whole.target.copy()
        # Each entry holds the variables that moved, and their values before.
        self._history: list[tuple[Indices, Floats]] = []
        self._cohorts: list[tuple[Indices, int]] = []
        self.members: Indices = np.zeros(0, np.intp)
        self.errors: Floats = np.zeros(0)
        self.activate(self.members)

    @property
    def all_errors(self) -> Floats:
        """Every variable's error; a parked one's is as of its departure."""
        self._all_errors[self.members] = self.errors
        return self._all_errors

    @property
    def has_parked(self) -> bool:
        return bool(self._cohorts)

    def activate(self, members: Indices) -> None:
        """Make exactly these variables active. Their errors must be current."""
        self.errors = self.all_errors[members]
        self.members, self.problem = members, self.whole.take(members)
        self.beta: Floats = self.all_beta[members]
        self.masks = optimality.masks(self.problem, self.beta)

    def park(self, keep: Mask) -> None:
        """Park the active variables that `keep` does not mark."""
        if not keep.all():
            self._cohorts.append((self.members[~keep], len(self._history)))
            self.activate(self.members[keep])

    def move(self, places: Indices, part: DualProblem, beta: Floats) -> tuple[Indices, Floats]:
        """Set β at some active `places`, which form `part`; return who moved, and how far."""
        change = beta - self.beta[places]
        moved = np.flatnonzero(change)
        variables = self.members[places[moved]]
        self._history.append((variables, self.all_beta[variables]))
        self.beta[places] = self.all_beta[self.members[places]] = beta
        masks = optimality.masks(part, beta)
        self.masks.up[:, places], self.masks.low[:, places] = masks
        return variables, change[moved]

    def newcomers(self, variables: Indices) -> Backlog:
        """Return the backlog of variables that have never been active."""
        changed = np.flatnonzero(self.all_beta)
        return Backlog(variables, changed, self.all_beta[changed])

    def release(self) -> list[Backlog]:
        """Empty the cohorts and return their backlogs, which the caller must `admit`."""
        backlogs, afresh = [], []
        then = self.all_beta.copy()
        for variables, departure in reversed(self._cohorts):
            while len(self._history) > departure:
                moved, before = self._history.pop()
                then[moved] = before
            changed = np.flatnonzero(then != self.all_beta)
            if len(changed) > _NEARLY_ALL * np.count_nonzero(self.all_beta):
                afresh.append(variables)
            else:
                backlogs.append(Backlog(variables, changed, self.all_beta[changed] - then[changed]))
        if afresh:
            variables = np.sort(np.concatenate(afresh))
            self._all_errors[variables] = self.whole.target[variables]
            backlogs.append(self.newcomers(variables))
        self._cohorts, self._history = [], []
        return backlogs

    def admit(self, backlogs: list[Backlog], products: list[Floats]) -> None:
        """Activate variables, given K[variables, changed] @ change for each backlog."""
        for backlog, product in zip(backlogs, products, strict=True):
            self._all_errors[backlog.variables] -= product
        joined = np.concatenate([self.members, *(backlog.variables for backlog in backlogs)])
        self.activate(np.sort(joined))
