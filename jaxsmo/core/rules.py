"""Selection rules for the pairwise driver.

A rule only proposes. The driver orders each pair, moves it, and decides when to stop.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, Mask
from jaxsmo.core import selection
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem

Pair = tuple[int, int]


@dataclass
class View:
    """What a rule sees. The driver updates it in place after every proposal."""

    problem: DualProblem
    beta: Floats  # (m,) signed multipliers, y · alpha
    errors: Floats  # (m,) target − Kβ; no intercept is included
    diagonal: Floats  # (m,)
    row: Callable[[int], Floats]  # a variable's (m,) kernel values
    tol: float  # in the units of the errors
    moved: bool = False  # whether the last proposal changed β

    @property
    def can_rise(self) -> Mask:
        return np.asarray(self.beta < self.problem.upper)

    @property
    def can_fall(self) -> Mask:
        return np.asarray(self.beta > self.problem.lower)

    def group(self, i: int) -> int:
        return int(self.problem.groups[:, i].argmax())

    def partners(self, i: int) -> Indices:
        """List the variables that may be paired with `i`: the rest of its group."""
        members = np.flatnonzero(self.problem.groups[self.group(i)])
        return np.delete(members, members == i)


class Rule(ABC):
    """Subclass this and yield pairs from `pairs`."""

    # The driver skips a step that would move β by less.
    min_move: float = 0.0

    @abstractmethod
    def pairs(self, view: View) -> Iterator[Pair]:
        """Yield two variables of one group at a time, in either order; return to give up."""


def _worst_violator(view: View) -> tuple[int, Floats]:
    """Return the variable that most needs to rise, and its slope towards each partner."""
    masks = optimality.masks(view.problem, view.beta)
    low = optimality.extremes(view.errors, masks).low
    i = int(selection.violations(view.errors, masks, low).argmax())
    return i, view.errors[i] - view.errors - masks.low[view.group(i)]


@dataclass
class MaxViolating(Rule):
    """The pair that violates the KKT conditions most (Keerthi and others, 2001)."""

    def pairs(self, view: View) -> Iterator[Pair]:
        while True:
            i, slope = _worst_violator(view)
            yield i, int(slope.argmax())
            if not view.moved:
                return


@dataclass
class SecondOrder(Rule):
    """The worst violator, with the partner that promises most (Fan, Chen and Lin, 2005)."""

    def pairs(self, view: View) -> Iterator[Pair]:
        while True:
            i, slope = _worst_violator(view)
            yield (
                i,
                int(selection.gains(slope, view.row(i), view.diagonal, view.diagonal[i]).argmax()),
            )
            if not view.moved:
                return


class _Threshold:
    """The running intercept b of the original algorithm, one for each group."""

    def __init__(self, view: View) -> None:
        self.view, self._b = view, np.zeros(len(view.problem.groups))

    def violators(self, among: Mask | bool = True) -> Iterator[int]:
        """Sweep the rows in order, yielding each that violates the KKT conditions at its turn."""
        view, start = self.view, 0
        while True:
            excess = view.errors - self._b[view.problem.groups.argmax(0)]
            is_off = (view.can_rise & (excess > view.tol)) | (view.can_fall & (excess < -view.tol))
            for i in start + np.flatnonzero((is_off & among)[start:]):
                before, start = view.beta, int(i) + 1
                yield int(i)
                if view.beta is not before:
                    break
            else:
                return

    def update(self, i: int, j: int) -> None:
        """Take b from whichever of a moved pair is free, or else midway between the two."""
        view = self.view
        is_free = optimality.is_free(view.problem, view.beta)
        sources = [k for k in (i, j) if is_free[k]][:1] or [i, j]
        self._b[view.group(i)] = view.errors[sources].mean()


@dataclass
class Random(Rule):
    """The textbook's simplified SMO: each violator in turn, with a random partner.

    It gives up after `max_passes` sweeps in a row without a change. `on_sweep` is called with the
    number of pairs that each sweep changed.
    """

    seed: int | None = 0
    max_passes: int = 100
    on_sweep: Callable[[int], None] | None = None
    min_move: float = 1e-5

    def pairs(self, view: View) -> Iterator[Pair]:
        generator, threshold, quiet = np.random.default_rng(self.seed), _Threshold(view), 0
        while quiet < self.max_passes:
            changed = 0
            try:
                for i in threshold.violators():
                    partners = view.partners(i)
                    if len(partners):
                        j = int(partners[generator.integers(len(partners))])
                        try:
                            yield i, j
                        finally:  # the driver may stop here, at the optimum
                            changed += view.moved
                        if view.moved:
                            threshold.update(i, j)
            finally:
                if self.on_sweep is not None:
                    self.on_sweep(changed)
            quiet = 0 if changed else quiet + 1


@dataclass
class Platt(Rule):
    """Platt's heuristics of 1998.

    Sweeps over all rows alternate with runs of sweeps over the free ones. A violator tries the
    free partner whose error differs most, then the other free ones, then all, each from a random
    place, until one moves.
    """

    seed: int | None = 0
    min_move: float = 1e-10

    def pairs(self, view: View) -> Iterator[Pair]:
        generator, threshold, sweeps_all = np.random.default_rng(self.seed), _Threshold(view), True
        while True:
            changed = 0
            for i in threshold.violators(sweeps_all or view.can_rise & view.can_fall):
                for j in self._candidates(view, i, generator):
                    yield i, j
                    if view.moved:
                        threshold.update(i, j)
                        changed += 1
                        break
            if sweeps_all and not changed:
                return
            sweeps_all = not sweeps_all and not changed

    @staticmethod
    def _candidates(view: View, i: int, generator: np.random.Generator) -> Iterator[int]:
        partners, can_rise, can_fall = view.partners(i), view.can_rise, view.can_fall
        slope = view.errors[i] - view.errors
        # A pair that is blocked by its bounds would cost a device call and change nothing.
        can_move = (can_rise[i] & can_fall & (slope > 0)) | (can_fall[i] & can_rise & (slope < 0))
        is_free = (can_rise & can_fall)[partners]
        if is_free.any():
            yield int(partners[is_free][np.abs(slope[partners[is_free]]).argmax()])
        for pool in (partners[is_free], partners[~is_free]):
            turned = np.roll(pool, generator.integers(max(len(pool), 1)))
            yield from turned[can_move[turned]].tolist()


_SEEDED = {"random": Random, "platt": Platt}
_DETERMINISTIC = {"max_violating": MaxViolating, "second_order": SecondOrder}
RULE_NAMES = (*_SEEDED, *_DETERMINISTIC)


def as_rule(selection: str | Rule, seed: int | None = 0) -> Rule:
    """Return the rule of that name, or `selection` itself if it is a rule."""
    if not isinstance(selection, str) and hasattr(selection, "pairs"):
        return selection
    if isinstance(selection, str) and selection in RULE_NAMES:
        return _SEEDED[selection](seed) if selection in _SEEDED else _DETERMINISTIC[selection]()
    raise ValueError(f"selection must be one of {RULE_NAMES} or a Rule; got {selection!r}.")
