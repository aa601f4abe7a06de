"""What the caller asks of a solve."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxsmo._util.arrays import Floats
from jaxsmo.qp.joined import Solutions
from jaxsmo.qp.solution import Solution, Status


def ignore_progress(*_: object) -> None:
    """The default of each listener in `Settings`."""


class Course(NamedTuple):
    """How far an open problem has come."""

    admitted: float  # the share of its variables that the solver has taken in
    steps: float  # for each of its variables
    gap: float


@dataclass(frozen=True)
class Settings:
    """Limits of one call. `max_steps` applies to each problem, the others to all together."""

    tol: float = 1e-3
    max_steps: float = math.inf
    deadline: float = math.inf  # on the clock of `time.monotonic`
    cache_bytes: int = 1 << 30
    shrinking: bool = True
    solver: str = "auto"  # or "block", "device" or "pairwise"
    # Called with the number of problems that have just finished, and a current gap.
    report: Callable[[int, float], None] = field(default=ignore_progress, compare=False)
    # Called before `report`, with a problem's number and its course, or `None` once it has ended.
    follow: Callable[[int, Course | None], None] = field(default=ignore_progress, compare=False)
    # Called with a problem's number and its latest β.
    note: Callable[[int, Floats], None] = field(default=ignore_progress, compare=False)
    # Called with a problem's number and the block driver's solution. It may raise to end them all.
    finish: Callable[[int, Solution], None] = field(default=ignore_progress, compare=False)
    # Called with a sentence about each path that is taken, and why.
    explain: Callable[[str], None] = field(default=ignore_progress, compare=False)

    def published(self, ends: dict[int, Solution]) -> dict[int, Solution]:
        """Tell `note` and `report` about some numbered solutions, and return them."""
        for number, end in ends.items():
            self.note(number, end.beta)
        gaps = [float(end.gap) for end in ends.values() if end.status == Status.CONVERGED]
        self.report(len(gaps), max(gaps, default=math.inf))
        return ends

    def published_together(self, first: int, ends: Solutions) -> None:
        """The same for solutions numbered from `first`, as arrays if nobody takes notes."""
        if self.note is not ignore_progress:
            self.published(dict(enumerate(ends, first)))
            return
        gaps = ends.whole.gap[ends.whole.status == Status.CONVERGED]
        self.report(len(gaps), float(gaps.max()) if len(gaps) else math.inf)

    @property
    def steps_allowed(self) -> float:
        """The steps that a problem may take if it starts now."""
        return 0 if self.limit_reached(0) else self.max_steps

    def limit_reached(self, steps: int) -> Status:
        """Return the limit that ends a problem after `steps`, or `RUNNING`."""
        if steps >= self.max_steps:
            return Status.MAX_STEPS
        return Status.MAX_TIME if time.monotonic() >= self.deadline else Status.RUNNING
