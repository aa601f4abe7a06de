"""The block driver for one problem that is split over devices, each of which keeps its errors.

In a round the devices receive the rows that moved, update their own errors, and return their worst
violators. The host never sees the other errors until the last round is over.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo.arrays import AnyArray, Floats, Indices, padded
from jaxsmo.gram.paged import PagedGram
from jaxsmo.qp import optimality
from jaxsmo.qp.problem import DualProblem
from jaxsmo.solvers.active import Backlog
from jaxsmo.solvers.choice import BLOCK_SIZES
from jaxsmo.solvers.requests import Course
from jaxsmo.solvers.rounding import add_exactly
from jaxsmo.solvers.track import Track

# Candidates of all devices for each group and direction, and the fewest of each device.
_CANDIDATES, _FEWEST = 1024, 64


class _Share(NamedTuple):
    """What a device holds for its l rows, each of which has c variables."""

    scores: AnyArray  # (l,) Kβ, by Kahan's sum
    excess: AnyArray  # (l,)
    # (l c, 2 g) the errors at β = 0, for rising and then negated for falling; −inf if it cannot
    urges: AnyArray
    first: AnyArray  # (1,) the number of its first variable among those of all devices


def _advance(
    share: _Share, totals: list[Array], moved: Array, urges: Array, *, count: int
) -> tuple[_Share, tuple[Array, ...]]:
    """Add the tiles' totals, set the `urges` of those `moved`, and nominate `count` a side."""
    scores, excess = add_exactly(share.scores, share.excess, jnp.concatenate(totals))
    length, sides = share.urges.shape
    own = jnp.where(moved >= share.first, moved - share.first, length)
    urges = share.urges.at[own].set(urges, mode="drop")
    signs = jnp.repeat(jnp.array([-1, 1], scores.dtype), sides // 2)
    copies = length // len(scores)
    places = lax.top_k(urges.T + signs[:, None] * jnp.repeat(scores, copies), count)[1].ravel()
    nominees = places + share.first, scores[places // copies], excess[places // copies]
    return _Share(scores, excess, urges, share.first), nominees


class SplitErrors:
    """A problem's errors, on the devices that hold its rows. At first they are those of β = 0."""

    def __init__(self, gram: PagedGram, problem: DualProblem) -> None:
        self._gram, self._problem = gram, problem
        backend, sample = gram.backend, problem.sample
        devices, (length, stands) = len(backend.devices), gram.standing()
        order = np.argsort(sample, kind="stable")
        copy = np.empty_like(order)
        copy[order] = np.arange(len(order)) - np.searchsorted(sample[order], sample[order])
        self._copies = int(copy.max()) + 1
        self._places = stands[sample] * self._copies + copy
        held = length * self._copies
        self._variables = np.full(devices * held, -1)
        self._variables[self._places] = np.arange(len(sample))
        self._count = min(max(_CANDIDATES // devices, _FEWEST), held)
        urges = np.full((devices * held, 2 * len(problem.groups)), -np.inf, gram.dtype)
        urges[self._places] = self._urges(problem, problem.start)
        zeros = np.zeros(devices * length, gram.dtype)
        share = _Share(zeros, zeros, urges, np.arange(devices, dtype=np.int32) * held)
        with backend.scope():
            self.share: _Share = jax.device_put(share, backend.sharding)

    def _urges(self, part: DualProblem, beta: Floats) -> Floats:
        free = optimality.freedom(part, beta)
        return np.vstack([part.target + free.rise, -part.target - free.fall]).T

    def _errors(self, variables: Indices, scores: Floats, excess: Floats) -> Floats:
        return np.asarray(self._problem.target[variables] - scores + excess)

    def advance(self, change: Backlog, beta: Floats) -> tuple[Indices, Floats]:
        """Take in a change, after which its `variables` stand at `beta`; return the candidates."""
        problem, most = self._problem, BLOCK_SIZES[-1]
        totals = self._gram.totals(problem.sample[change.changed], change.change)
        moved = padded(self._places[change.variables] + 1, most, np.int32) - 1
        urges = padded(self._urges(problem.take(change.variables), beta), most, self._gram.dtype)
        arguments = self.share, totals, moved, urges
        self.share, nominees = self._gram.backend.run_split(
            _advance, (True, True, False, False), *arguments, count=self._count
        )
        places, scores, excess = map(np.asarray, nominees)
        variables = self._variables[places]
        is_real = variables >= 0
        return variables[is_real], self._errors(variables, scores, excess)[is_real]

    def gathered(self) -> Floats:
        """Return every variable's error."""
        sums = (np.asarray(part)[self._places // self._copies] for part in self.share[:2])
        return self._errors(np.arange(len(self._places)), *sums)


class SplitTrack(Track):
    """A `Track` whose active variables are the last block and the devices' candidates.

    Once they are settled the errors are gathered, and the check goes on as for any other.
    """

    def __init__(self, gram: PagedGram, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._gram = gram
        self._errors: SplitErrors | None = None

    @property
    def _holds_all_errors(self) -> bool:
        return self._errors is None

    def _take_in_rows(self) -> Course[None]:
        if self.crawl.is_crawling:  # its remedies need every error
            yield from super()._take_in_rows()
            return
        self._errors, start = SplitErrors(self._gram, self.problem), self.problem.start
        started = np.flatnonzero(start)
        self._account(started, start[started])
        self._nominate(Backlog(started[:0], started, start[started]))
        yield from self._descend(0.0)
        everything = np.arange(len(start))
        self.active.replace(everything, everything, self._errors.gathered())
        self._errors = None

    def _nominate(self, change: Backlog) -> None:
        assert self._errors is not None
        beta = self.active.all_beta[change.variables]
        candidates, errors = self._errors.advance(change, beta)
        self.active.replace(np.union1d(change.variables, candidates), candidates, errors)

    def _update_outside(self, places: Indices, changed: Indices, change: Floats) -> Course[None]:
        if self._errors is None:
            yield from super()._update_outside(places, changed, change)
        else:
            self._nominate(Backlog(self.active.members[places], changed, change))
